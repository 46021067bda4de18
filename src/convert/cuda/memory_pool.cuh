#pragma once

#include <atomic>

#include "backend/cuda/card.cuh"
#include "convert/grid.h"

namespace pergola::convert::cuda {

// A card's memory up to a capacity, taken and given back in the order of a stream. It keeps what it has once had, for
// the driver is slow to hand memory out. Any thread may call.
class MemoryPool {
 public:
  MemoryPool(int index, size_t capacity);

  // Not zeroed. The stream must outlive it.
  Memory allocate(const pergola::cuda::Card& card, size_t bytes);
  std::shared_ptr<void> set_aside(const pergola::cuda::Card& card, size_t bytes);

 private:
  // Gives unused memory back to the driver if the pool has passed its capacity.
  void keep_within(const pergola::cuda::Card& card);
  size_t count(cudaMemPoolAttr attribute) const;
  [[noreturn]] void fail_for(size_t bytes) const;

  int index_;
  size_t capacity_;
  std::atomic<size_t> aside_ = 0;
  pergola::cuda::Owned<cudaMemPool_t, cudaMemPoolDestroy> pool_;
};

}  // namespace pergola::convert::cuda
