#include <algorithm>
#include <chrono>

#include "backend/bandwidth.h"
#include "backend/cuda/card.cuh"

namespace pergola::cuda {
namespace {

constexpr int threads = 256;
constexpr int loads_in_flight = 4;
constexpr size_t block_bytes = sizeof(uint4) * threads * loads_in_flight;

__global__ void read_kernel(uint4* data) {
  uint4* mine = data + size_t{blockIdx.x} * threads * loads_in_flight + threadIdx.x;
  unsigned bits = 0;
#pragma unroll
  for (int load = 0; load < loads_in_flight; ++load) {
    const uint4 value = __ldcs(mine + load * threads);
    bits ^= value.x ^ value.y ^ value.z ^ value.w;
  }
  // Never so, as all words are equal, but the compiler cannot know.
  if (bits != 0) mine->x = bits;
}

}  // namespace

double measure_bandwidth(int index) {
  constexpr int passes = 16;
  constexpr const char* action = "measuring its bandwidth";
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  check(cudaSetDevice(index), action);
  check(cudaMemGetInfo(&free_bytes, &total_bytes), action);
  const auto blocks = static_cast<unsigned>(std::min(free_bytes / 2, size_t{1} << 30) / block_bytes);
  void* data = nullptr;
  check(cudaMalloc(&data, blocks * block_bytes), action);
  const Owned<void*, cudaFree> owner(data);
  check(cudaMemset(data, 0x5A, blocks * block_bytes), action);

  double best = 0;
  for (int round = 0; round < 3; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int pass = 0; pass < passes; ++pass) read_kernel<<<blocks, threads>>>(static_cast<uint4*>(data));
    check(cudaGetLastError(), action);
    check(cudaDeviceSynchronize(), action);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(passes * block_bytes * blocks) / elapsed.count());
  }
  return best;
}

}  // namespace pergola::cuda
