#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "backend/tower_device.h"

namespace pergola {

// The vision tower on a back end. It encodes one picture at a time, in slices between which steps may run.
class Tower {
 public:
  // The back end's workspace must have been made with tower_bytes(kind, weights, max_tokens).
  Tower(Backend& backend, const TowerWeights& weights, int max_tokens);

  // Loads one more part, or returns false if all are loaded. `advance` loads whatever is left.
  bool load_more();

  // Abandons any picture under way. The image's sides are whole cells.
  void start(std::shared_ptr<const Image> image);
  // Works for about that long, and says whether the picture is done.
  bool advance(std::chrono::steady_clock::duration time);
  // [token][output_size]
  std::vector<float> take_embeddings() { return std::move(embeddings_); }

  // Call this before each of the back end's steps.
  void make_way() { device_->make_way(); }

 private:
  void run_chunk();
  bool may_pause() const;

  const TowerWeights& weights_;
  int max_tokens_;
  std::unique_ptr<TowerDevice> device_;
  size_t loaded_parts_ = 0;

  std::shared_ptr<const Image> image_;
  std::vector<float> embeddings_;
  // Where the next chunk is. Attention passes over the patches twice: to keep their heads, and then to attend.
  size_t part_ = 0;
  int pass_ = 0;
  int patch_ = 0;
  int chunk_patches_ = 0;
};

}  // namespace pergola
