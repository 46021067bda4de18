#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backend/backend.h"

namespace pergola {

struct Extent {
  Backend* backend = nullptr;
  std::byte* memory = nullptr;
  size_t bytes = 0;
};

// A page or a recurrent state, in its pieces on the stages. Its operations are queued like any others.
class Record {
 public:
  void append(const Extent& extent);
  size_t byte_count() const;

  void clear() const;
  void copy_from(const Record& source) const;
  void upload(std::span<const std::byte> source) const;
  // Waits for the bytes.
  void download(std::span<std::byte> destination) const;

 private:
  std::vector<Extent> extents_;
};

}  // namespace pergola
