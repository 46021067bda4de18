#include "convert/cuda/memory_pool.cuh"
#include "core/error.h"

namespace pergola::convert::cuda {

using pergola::cuda::Card;
using pergola::cuda::check;

MemoryPool::MemoryPool(int index, size_t capacity) : index_(index), capacity_(capacity) {
  cudaMemPoolProps properties = {};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = index;
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties), "making a memory pool");
  pool_.reset(pool);
  uint64_t kept = UINT64_MAX;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept), "making a memory pool");
}

Memory MemoryPool::allocate(const Card& card, size_t bytes) {
  const cudaStream_t stream = card.select().stream;
  const size_t held = count(cudaMemPoolAttrReservedMemCurrent);
  void* memory = nullptr;
  // The driver refuses only after it has given back what the pool does not use.
  if (cudaMallocFromPoolAsync(&memory, std::max<size_t>(bytes, 1), pool_.get(), stream) != cudaSuccess) fail_for(bytes);
  Memory result(static_cast<std::byte*>(memory), [stream](std::byte* start) { cudaFreeAsync(start, stream); });
  if (count(cudaMemPoolAttrReservedMemCurrent) > held) keep_within(card);
  return result;
}

std::shared_ptr<void> MemoryPool::set_aside(const Card& card, size_t bytes) {
  aside_ += bytes;
  std::shared_ptr<void> result(nullptr, [this, bytes](void*) { aside_ -= bytes; });
  keep_within(card);
  return result;
}

void MemoryPool::keep_within(const Card& card) {
  if (count(cudaMemPoolAttrReservedMemCurrent) + aside_ <= capacity_) return;
  // The pool lets go only of what it has seen the stream finish with.
  card.wait();
  check(cudaStreamSynchronize(card.select().stream), "running a step");
  check(cudaMemPoolTrimTo(pool_.get(), 0), "giving memory back");
  if (count(cudaMemPoolAttrUsedMemCurrent) + aside_ > capacity_) fail_for(0);
}

size_t MemoryPool::count(cudaMemPoolAttr attribute) const {
  uint64_t bytes = 0;
  check(cudaMemPoolGetAttribute(pool_.get(), attribute, &bytes), "counting its memory");
  return bytes;
}

void MemoryPool::fail_for(size_t bytes) const {
  fail("GPU {} is too small for this conversion, which needs over {} MiB: free some, or convert with --devices cpu",
       index_, (count(cudaMemPoolAttrUsedMemCurrent) + aside_ + bytes) >> 20);
}

}  // namespace pergola::convert::cuda
