#include <algorithm>

#include "backend/backend.h"
#include "backend/cuda/parts.cuh"
#include "core/numeric.h"

namespace pergola::cuda {
namespace {

constexpr int part_warps = 4;
constexpr int part_threads = 32 * part_warps;
constexpr int parts_at_once = 4;

struct StoreJob {
  ProductView product;
  uint2* part;
  uint2* host_part;
};

// A warp to each group of each row. Its dependents wait for an event, so there are none to release.
__global__ void __launch_bounds__(part_threads) store_part_kernel(const __grid_constant__ StoreJob job) {
  const int width = job.product.output_count;
  const int group = blockIdx.x * part_warps + uniform_warp_index();
  if (group * group_size >= width) return await_inputs();
  const ProductReader reader(job.product, group);
  await_inputs();
  const uint2 halves = pack_halves(reader.read(blockIdx.y) * (1 / part_unit));
  const int column = group * 32 + lane_index();
  if (4 * column >= width) return;
  const int index = blockIdx.y * (width / 4) + column;
  job.part[index] = halves;
  if (job.host_part != nullptr) job.host_part[index] = halves;
}

struct AddJob {
  const uint2* parts[parts_at_once];  // Null after the last.
  float4* residual;
  int count;
};

__global__ void __launch_bounds__(part_threads) add_parts_kernel(const __grid_constant__ AddJob job) {
  release_dependents();
  await_inputs();
  const int index = blockIdx.x * part_threads + threadIdx.x;
  if (index >= job.count) return;
  // All loads start first, so that their trips over the bus overlap.
  uint2 halves[parts_at_once];
#pragma unroll
  for (int i = 0; i < parts_at_once; ++i) halves[i] = job.parts[i] != nullptr ? __ldcg(job.parts[i] + index) : uint2{};
  float4 sum = __ldcg(job.residual + index);
#pragma unroll
  for (const uint2 part : halves) sum = sum + unpack_halves(part) * part_unit;
  job.residual[index] = sum;
}

}  // namespace

void store_part(const Queue& queue, int row_count, const ProductView& product, uint16_t* part, uint16_t* host_part) {
  launch(queue, store_part_kernel,
         {dim3(divide_up(product.output_count, group_size * part_warps), row_count), part_threads},
         StoreJob{product, reinterpret_cast<uint2*>(part), reinterpret_cast<uint2*>(host_part)});
}

void add_parts(const Queue& queue, int value_count, std::span<const uint16_t* const> parts, float* residual) {
  for (size_t first = 0; first < parts.size(); first += parts_at_once) {
    AddJob job = {{}, reinterpret_cast<float4*>(residual), value_count / 4};
    for (size_t i = first; i < std::min(parts.size(), first + parts_at_once); ++i)
      job.parts[i - first] = reinterpret_cast<const uint2*>(parts[i]);
    launch(queue, add_parts_kernel, {divide_up(job.count, part_threads), part_threads}, job);
  }
}

}  // namespace pergola::cuda
