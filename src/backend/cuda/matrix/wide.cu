#include <type_traits>

#include "backend/cuda/matrix/formats.cuh"
#include "backend/cuda/matrix/wide.cuh"

namespace pergola::cuda {
namespace {

// A block of four warps computes 128 x 128 sums. Three stages of one line take 96 KB.
constexpr int tile_size = 128;
constexpr int stage_count = 3;
constexpr int side_bytes = tile_size * line_bytes;
constexpr int thread_count = 128;

template <bool bytes>
__global__ void __launch_bounds__(thread_count) wide_kernel(const __grid_constant__ WideJob job) {
  extern __shared__ __align__(128) std::byte shared[];
  release_dependents();
  const int2 tile = banded_tile(blockIdx.x, divide_up(job.row_count, tile_size), job.stride / tile_size, 8);
  const uint32_t base = shared_address(shared);
  const auto fetch = [&](int line) {
    if (line < job.line_count) {
      const uint32_t stage = base + line % stage_count * 2 * side_bytes + 16 * threadIdx.x;
      const std::byte* rows =
          job.rows + (static_cast<size_t>(line) * job.row_capacity + tile.x * tile_size) * line_bytes;
      const std::byte* weights =
          job.weights + (static_cast<size_t>(line) * job.output_capacity + tile.y * tile_size) * line_bytes;
#pragma unroll
      for (int byte = 0; byte < side_bytes; byte += 16 * thread_count) {
        copy_async(stage + byte, rows + byte + 16 * threadIdx.x);
        copy_async(stage + side_bytes + byte, weights + byte + 16 * threadIdx.x);
      }
    }
    commit_copies();
  };
  await_inputs();
  for (int line = 0; line < stage_count - 1; ++line) fetch(line);

  const int lane = lane_index();
  const int first_row = warp_index() / 2 * 64;
  const int first_output = warp_index() % 2 * 64;
  std::conditional_t<bytes, int, float> sums[4][8][4] = {};
  for (int line = 0; line < job.line_count; ++line) {
    await_copies<stage_count - 2>();
    __syncthreads();
    fetch(line + stage_count - 1);
    const uint32_t stage = base + line % stage_count * 2 * side_bytes;
#pragma unroll
    for (int piece = 0; piece < 8; piece += 2) {
      uint32_t rows[4][4];
      uint32_t weights[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto address = [&](int row, int second) {
          return stage + row * line_bytes + 16 * ((piece + second) ^ (lane & 7));
        };
        load_matrices(rows[i], address(first_row + 16 * i + lane % 16, lane / 16));
        load_matrices(weights[i], side_bytes + address(first_output + 16 * i + lane / 16 * 8 + lane % 8, lane / 8 % 2));
      }
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const uint32_t* pair = weights[i % 8 / 2] + i % 2 * 2;
        add_product(sums[i / 8][i % 8], rows[i / 8], pair[0], pair[1]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int row = tile.x * tile_size + first_row + i / 2 * 8 + lane / 4;
    store_eight(job, row, tile.y * tile_size + first_output + i % 2 * 32, sums[i / 4][i % 2 * 4], i / 2 % 2);
  }
}

}  // namespace

void multiply_expanded(const Queue& queue, const WideJob& job) {
  const Grid grid = {divide_up(job.row_count, tile_size) * (job.stride / tile_size), thread_count,
                     stage_count * 2 * side_bytes};
  launch(queue, job.bytes ? wide_kernel<true> : wide_kernel<false>, grid, job);
}

ProductView multiply_wide(const Queue& queue, const DeviceMatrix& matrix, const OperandView& operand, int row_count,
                          std::byte* scratch, std::byte* sums) {
  const PackedShape& shape = matrix.shape;
  const bool bytes = operand.form == OperandForm::bytes;
  const WideJob job = {.rows = operand.values,
                       .weights = scratch,
                       .peaks = matrix.peaks,
                       .sums = reinterpret_cast<__half*>(sums),
                       .row_count = row_count,
                       .row_capacity = operand.row_capacity,
                       .output_capacity = round_up(shape.outputs, wide_tile),
                       .stride = shape.padded_outputs(),
                       .line_count = shape.group_count() * (bytes ? 1 : 2),
                       .scale = (!bytes               ? 1
                                 : shape.sums_bytes() ? mul1_byte_scale
                                                      : 1 / operand.peak()) /
                                sum_headroom(operand),
                       .bytes = bytes};
  expand(queue, matrix, job, scratch);
  (queue.warp_groups ? multiply_expanded_by_warp_groups : multiply_expanded)(queue, job);
  return {.sums = sums,
          .stride = job.stride,
          .half_precision = true,
          .output_count = shape.outputs,
          .output_scales = matrix.output_scales};
}

}  // namespace pergola::cuda
