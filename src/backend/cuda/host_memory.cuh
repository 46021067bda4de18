#pragma once

#include <memory>

#include "backend/cuda/queue.cuh"

namespace pergola::cuda {

struct FreePinned {
  void operator()(void* memory) const { cudaFreeHost(memory); }
};

// Host memory that kernels on any card read and write at the same address.
template <typename Value>
using Pinned = std::unique_ptr<Value[], FreePinned>;

template <typename Value>
Pinned<Value> allocate_pinned(size_t count) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, count * sizeof(Value), cudaHostAllocMapped | cudaHostAllocPortable),
        "pinning host memory");
  return Pinned<Value>(static_cast<Value*>(memory));
}

}  // namespace pergola::cuda
