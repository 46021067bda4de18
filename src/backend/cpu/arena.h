#pragma once

#include <cstddef>

namespace pergola::cpu {

// One mapping, handed out from the front. Its pages are zero, and cost no memory until they are first written.
class Arena {
 public:
  explicit Arena(size_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  std::byte* take(size_t bytes);
  void rewind(size_t used);
  size_t used() const { return used_; }

 private:
  size_t capacity_;
  size_t used_ = 0;
  std::byte* base_;
};

}  // namespace pergola::cpu
