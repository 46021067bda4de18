// A block takes one group of a few rows. A warp finishes each row, and the others wait with that group's weights in
// their registers. Each group leaves a part of the sums.
#include "backend/cuda/experts/router.cuh"

namespace pergola::cuda {
namespace {

// With more warps, a block would not fit beside one of the narrow kernel, and could not start early.
constexpr int block_rows = 3;

struct RouterJob {
  NormSource source;
  InlineRouter router;
  int row_count;
  bool rehearses;
};

struct alignas(16) NormedRow {
  uint2 words[32];
  float scale;
};

// For the rehearsal and the run.
using Passes = NormedRow[2][block_rows];

__device__ __forceinline__ void finish_row(const RouterJob& job, int index, Passes& passes) {
  const int row = blockIdx.y * block_rows + index;
  NormSource::Reader<false> reader(job.source, blockIdx.x, 0);
  rehearse_and_run(job.rehearses, [&](bool live) {
    float4 values = {};
    if (row < job.row_count) {
      reader.fetch(row);
      values = reader.finish(row, live);
    }
    const float scale = fmaxf(warp_magnitude(magnitude(values)), 1e-30F);
    passes[live][index].words[lane_index()] = pack_halves(values * __fdividef(1, scale));
    if (lane_index() == 0) passes[live][index].scale = scale;
    arrive_at_barrier(1 + live);
  });
}

// The tile after the router's last is the shared expert's gate.
__device__ __forceinline__ void multiply_tile(const RouterJob& job, int tile, const Passes& passes) {
  constexpr int unit_bytes = PackedShape{}.unit_bytes();
  constexpr int row_pieces = group_size / 8;
  const InlineRouter& router = job.router;
  const bool is_gate = tile == router.tile_count;
  const std::byte* unit =
      is_gate ? router.gate + blockIdx.x * unit_bytes
              : router.weights + unit_index(tile, blockIdx.x, router.tile_count, gridDim.x) * unit_bytes;
  const int eighth = lane_index() / 4;
  const int quad = lane_index() & 3;
  uint4 weights[4][4];  // [output 8i + g][piece]
#pragma unroll
  for (int i = 0; i < 16; ++i)
    weights[i / 4][i % 4] =
        __ldg(reinterpret_cast<const uint4*>(unit) + (i / 4 * 8 + eighth) * row_pieces + i % 4 * 4 + quad);
  const int first_row = blockIdx.y * block_rows + 2 * quad;
  float* target = router.sums + (blockIdx.x * job.row_count + first_row) * router.stride +
                  (is_gate ? router.stride - group_size : tile * tile_outputs) + eighth;
  rehearse_and_run(job.rehearses, [&](bool live) {
    wait_at_barrier(1 + live);
    const auto* inputs = reinterpret_cast<const uint4*>(passes[live][min(eighth, block_rows - 1)].words) + quad;
    float sums[2][4] = {};
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
      const uint4 input = inputs[4 * piece];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 low = weights[2 * half][piece];
        const uint4 high = weights[2 * half + 1][piece];
        mma_half(sums[half], {low.x, high.x, low.y, high.y}, input.x, input.y);
        mma_half(sums[half], {low.z, high.z, low.w, high.w}, input.z, input.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float scale = passes[live][min(2 * quad + i, block_rows - 1)].scale;
      const bool stores = live && 2 * quad + i < block_rows && first_row + i < job.row_count;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        store_if(stores, target + i * router.stride + 8 * j, __float_as_uint(sums[j / 2][j % 2 * 2 + i] * scale));
    }
  });
}

__global__ void __maxnreg__(96) router_kernel(const __grid_constant__ RouterJob job) {
  __shared__ Passes passes;
  release_dependents();
  const int warp = uniform_warp_index();
  warp < block_rows ? finish_row(job, warp, passes) : multiply_tile(job, warp - block_rows, passes);
}

}  // namespace

void prepare_logits(const Queue& queue, int row_count, const NormSource& source, const InlineRouter& router) {
  const dim3 blocks(divide_up(source.norm.width, group_size), divide_up(row_count, block_rows));
  launch(queue, router_kernel, {blocks, 32 * (block_rows + router.tile_count + 1)},
         {source, router, row_count, queue.dependent_launch});
}

}  // namespace pergola::cuda
