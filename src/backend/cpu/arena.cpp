#include "backend/cpu/arena.h"

#include <sys/mman.h>

#include <algorithm>

#include "backend/layout.h"
#include "core/error.h"
#include "core/huge_pages.h"
#include "core/numeric.h"

namespace pergola::cpu {

Arena::Arena(size_t capacity)
    : capacity_(capacity),
      base_(static_cast<std::byte*>(
          mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  if (base_ == MAP_FAILED) fail("the system refused {} MiB of memory", capacity >> 20);
  prefer_huge_pages(base_, capacity);
}

Arena::~Arena() { munmap(base_, capacity_); }

std::byte* Arena::take(size_t bytes) {
  bytes = round_up(bytes, allocation_alignment);
  if (bytes > capacity_ - used_)
    fail("{} bytes more do not fit the {} that are left of the CPU's reserve", bytes, capacity_ - used_);
  used_ += bytes;
  return base_ + (used_ - bytes);
}

void Arena::rewind(size_t used) {
  std::fill(base_ + used, base_ + used_, std::byte());
  used_ = used;
}

}  // namespace pergola::cpu
