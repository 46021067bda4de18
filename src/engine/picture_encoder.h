#pragma once

#include <deque>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "engine/request.h"
#include "model/tower.h"

namespace pergola {

// One picture's way through the tower, shared by the requests that show it.
struct PictureEncoding {
  PromptPicture picture;
  std::future<std::shared_ptr<const Image>> pixels;
  std::vector<float> embeddings;  // [token][hidden], once it is done.
  std::string error;

  bool is_done() const { return !embeddings.empty() || !error.empty(); }
};

// Runs pictures through the tower one at a time, and remembers the latest results.
class PictureEncoder {
 public:
  // `tower` may be null.
  explicit PictureEncoder(Tower* tower) : tower_(tower) {}

  // The work stops when the last holder lets go.
  std::shared_ptr<PictureEncoding> find(const PromptPicture& picture);
  // One slice of work, on this picture or on another that was started first.
  void advance(const std::shared_ptr<PictureEncoding>& wanted);

  // Loads a piece of the tower ahead of the first picture. Returns false when there is no more to do.
  bool warm_up();

  uint64_t encoded_count() const { return encoded_count_; }

 private:
  void work_on(PictureEncoding& encoding);
  void remember(std::shared_ptr<PictureEncoding> encoding);

  Tower* tower_;
  std::weak_ptr<PictureEncoding> current_;
  std::deque<std::shared_ptr<PictureEncoding>> recent_;  // The latest last.
  uint64_t encoded_count_ = 0;
};

}  // namespace pergola
