#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

#include "core/numeric.h"

namespace pergola {

// Huge pages stream faster, and cost far fewer faults when first written. Where there are none, this changes nothing.
inline void prefer_huge_pages(std::byte* memory, size_t bytes) {
  constexpr uintptr_t huge_page = 2 << 20;
  const auto address = reinterpret_cast<uintptr_t>(memory);
  const size_t skipped = round_up(address, huge_page) - address;
  if (bytes >= skipped + huge_page) madvise(memory + skipped, bytes - skipped, MADV_HUGEPAGE);
}

}  // namespace pergola
