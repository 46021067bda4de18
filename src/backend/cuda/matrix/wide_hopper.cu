// The wide product on Hopper: one warp feeds shared memory by bulk copies while two warp groups multiply. Blocks work
// in clusters of two, on neighbouring rows, and each fetches half of the weights for both.
#include <algorithm>
#include <type_traits>

#include "backend/cuda/matrix/warp_group.cuh"
#include "backend/cuda/matrix/wide.cuh"

namespace pergola::cuda {
namespace {

constexpr int block_rows = 128;
constexpr int ring_bytes = 192 * 1024;
constexpr int consumer_threads = 256;
constexpr int thread_count = consumer_threads + 32;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <bool bytes, int width>
__device__ __forceinline__ void multiply_tiles(const WideJob& job) {
  constexpr int row_bytes = block_rows * line_bytes;
  constexpr int weight_bytes = width * line_bytes;
  constexpr int stage_bytes = row_bytes + weight_bytes;
  constexpr int stage_count = ring_bytes / stage_bytes;
  extern __shared__ std::byte shared[];
  const uint32_t ring = round_up(shared_address(shared), 1024U);
  const uint32_t full = ring + ring_bytes;
  const uint32_t empty = full + 8 * stage_count;
  release_dependents();
  if (threadIdx.x < stage_count) {
    initialize_barrier(full + 8 * threadIdx.x, 1);
    initialize_barrier(empty + 8 * threadIdx.x, 4);  // Both warp groups of both blocks.
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  synchronize_cluster();
  await_inputs();

  const int rank = blockIdx.x % 2;
  const int row_tiles = divide_up(job.row_count, 2 * block_rows);
  const int output_tiles = divide_up(job.stride, width);
  const int warp_group = __shfl_sync(whole_warp, threadIdx.x / 128, 0);
  int stage = 0;
  uint32_t phase = 0;
  const auto advance = [&] {
    if (++stage == stage_count) stage = 0, phase ^= 1;
  };
  const auto for_each_tile = [&](const auto& body) {
    for (int index = blockIdx.x / 2; index < row_tiles * output_tiles; index += gridDim.x / 2) {
      const int2 tile = banded_tile(index, row_tiles, output_tiles, 8);
      body((2 * tile.x + rank) * block_rows, tile.y * width);
    }
  };

  if (warp_group == 2) {
    if (lane_index() == 0) {
      for_each_tile([&](int first_row, int first_output) {
        for (size_t line = 0; line < job.line_count; ++line, advance()) {
          await_barrier(empty + 8 * stage, phase ^ 1);
          const uint32_t barrier = full + 8 * stage;
          const uint32_t destination = ring + stage * stage_bytes;
          expect_bytes(barrier, stage_bytes);
          copy_bulk(destination, job.rows + (line * job.row_capacity + first_row) * line_bytes, row_bytes, barrier);
          copy_bulk_to_pair(destination + row_bytes + rank * weight_bytes / 2,
                            job.weights + (line * job.output_capacity + first_output + rank * width / 2) * line_bytes,
                            weight_bytes / 2, barrier);
        }
      });
    }
    __syncwarp();
  } else {
    std::conditional_t<bytes, int, float> sums[width / 2] = {};
    const auto free_stage = [&](int which) {
      if (threadIdx.x % 128 < 2) arrive_in_block(empty + 8 * which, threadIdx.x % 128);
    };
    for_each_tile([&](int first_row, int first_output) {
      int previous = 0;
      for (int line = 0; line < job.line_count; ++line, previous = stage, advance()) {
        await_barrier(full + 8 * stage, phase);
        const uint64_t rows = describe_rows(ring + stage * stage_bytes + warp_group * row_bytes / 2);
        const uint64_t weights = describe_rows(ring + stage * stage_bytes + row_bytes);
        fence_products();
#pragma unroll
        for (int i = 0; i < 4; ++i) multiply_rows(sums, rows + 2 * i, weights + 2 * i, line + i);
        commit_products();
        await_products<1>();
        if (line > 0) free_stage(previous);
      }
      await_products<0>();
      free_stage(previous);
#pragma unroll
      for (auto& sum : sums) pin(sum);
#pragma unroll
      for (int i = 0; i < width / 16; ++i) {
        const int row = first_row + warp_index() * 16 + i % 2 * 8 + lane_index() / 4;
        store_eight(job, row, first_output + i / 2 * 32, sums + i / 2 * 16, i % 2);
      }
    });
  }
  // A block's barriers must outlive its partner's arrivals.
  synchronize_cluster();
}

#else
template <bool bytes, int width>
__device__ void multiply_tiles(const WideJob&) {}
#endif

template <bool bytes, int width>
__global__ void __launch_bounds__(thread_count, 1) wide_hopper_kernel(const __grid_constant__ WideJob job) {
  multiply_tiles<bytes, width>(job);
}

}  // namespace

void multiply_expanded_by_warp_groups(const Queue& queue, const WideJob& job) {
  const int pairs = queue.multiprocessor_count / 2;
  const auto tiles = [&](int width) { return divide_up(job.row_count, 2 * block_rows) * divide_up(job.stride, width); };
  // Half-width tiles are slower by the sum, but can fill the last wave.
  const bool slim = divide_up(tiles(128), pairs) * 0.58 < divide_up(tiles(256), pairs);
  const auto kernel = job.bytes ? (slim ? wide_hopper_kernel<true, 128> : wide_hopper_kernel<true, 256>)
                                : (slim ? wide_hopper_kernel<false, 128> : wide_hopper_kernel<false, 256>);
  launch(queue, kernel, {2 * std::min(pairs, tiles(slim ? 128 : 256)), thread_count, ring_bytes + 2048, 2}, job);
}

}  // namespace pergola::cuda
