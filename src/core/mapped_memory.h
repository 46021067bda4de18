#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

#include "core/huge_pages.h"

namespace pergola {

struct Unmapper {
  size_t bytes = 0;
  void operator()(std::byte* memory) const { munmap(memory, bytes); }
};

// Memory that goes back to the system when it is freed. On the heap, large blocks that come and go leave holes, which
// small long-lived ones then split, and so the process grows.
using MappedMemory = std::unique_ptr<std::byte, Unmapper>;

// Null if the system refuses.
inline MappedMemory map_memory(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  prefer_huge_pages(static_cast<std::byte*>(memory), bytes);
  return {static_cast<std::byte*>(memory), Unmapper{bytes}};
}

}  // namespace pergola
