// A block of four warps takes a tile of 128 rows and a strip of 128 outputs. It decodes and multiplies in turn, and a
// second block on its multiprocessor does the one while it does the other.
#include <algorithm>
#include <limits>

#include "backend/cuda/matrix/formats.cuh"
#include "backend/cuda/matrix/fused.cuh"
#include "backend/cuda/matrix/warp_group.cuh"
#include "backend/cuda/workspace.h"

namespace pergola::cuda {
namespace {

constexpr int warp_count = fused_tile / tile_outputs;
constexpr int thread_count = 32 * warp_count;
constexpr int stage_count = 3;
constexpr int stage_bytes = fused_tile * line_bytes;
constexpr int max_parts = 10;
constexpr int swizzle_alignment = 1024;

// A warp replaces a unit as soon as it has decoded it, and needs the next but one two lines later.
constexpr int unit_buffers(bool bytes) { return bytes ? 2 : 1; }

struct FusedJob {
  const std::byte* weights;
  const std::byte* grid;
  const std::byte* rows;
  const ExpertBatch* batches;
  __half* sums;
  size_t expert_bytes;
  CodebookHash hash;
  int format, grid_bytes, unit_bytes, unit_groups, unit_count, tile_count;
  int row_count, row_capacity, stride, batch_count;
  int end_block;  // The job's blocks end here.
  float scale;
};

struct FusedLaunch {
  FusedJob jobs[max_siblings];
  float4* parts;  // [part][block][fours_per_thread][thread]
  int part_count;
};

// [tile of 16 outputs][8 rows][output g or g + 8][row 2t or 2t + 1], the last three as one index.
template <typename Sum>
using BlockSums = Sum[2][64];

// sums += one line of the rows times the weights' words from `first` on.
template <int first, typename Sum, typename Group>
__device__ __forceinline__ void multiply_line(const Group& weights, uint32_t line, [[maybe_unused]] int row_count,
                                              BlockSums<Sum>& sums) {
  uint32_t fragments[4][2][4];
#pragma unroll
  for (int i = 0; i < 32; ++i)
    fragments[i / 8][i / 4 % 2][i % 4] = weights[i / 4 % 2][i % 2][first + i / 8 * 2 + i / 2 % 2];
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  fence_products();
#pragma unroll
  for (int i = 0; i < 8; ++i) multiply_rows(sums[i % 2], fragments[i / 2][i % 2], describe_rows(line) + i / 2 * 2);
  commit_products();
  await_products<0>();
#pragma unroll
  for (int i = 0; i < 128; ++i) pin(sums[i / 64][i % 64]);
#else
  const int lane = lane_index();
#pragma unroll
  for (int row = 0; row < fused_tile; row += 16) {
    if (row % 32 == 0 && row >= row_count) break;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t rows[4];
      load_matrices(
          rows, line + (row + lane / 16 * 8 + lane % 8) * line_bytes + 16 * ((2 * step + lane / 8 % 2) ^ (lane & 7)));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        auto& tile = reinterpret_cast<Sum(&)[4]>(sums[i % 2][row / 2 + i / 2 * 4]);
        add_product(tile, fragments[step][i % 2], rows[i / 2 * 2], rows[i / 2 * 2 + 1]);
      }
    }
  }
#endif
}

inline constexpr int fours_per_thread = 32;

// Where a thread's sum of that number lies in its block's tile, as (row, output).
__device__ __forceinline__ int2 place_of_sum(int i) {
  return {2 * (lane_index() & 3) + i % 64 / 4 * 8 + i % 2,
          warp_index() * tile_outputs + lane_index() / 4 + i / 64 * 16 + i / 2 % 2 * 8};
}

// A part is whole tiles, in the order of the registers.
template <typename Sum>
__device__ __forceinline__ void store_part(float4* tile, int row_count, const BlockSums<Sum>& sums) {
#pragma unroll
  for (int i = 0; i < fours_per_thread; ++i) {
    const Sum* four = &sums[i / 16][i % 16 * 4];
    if (i % 16 * 8 < row_count)
      tile[i * thread_count] = {static_cast<float>(four[0]), static_cast<float>(four[1]), static_cast<float>(four[2]),
                                static_cast<float>(four[3])};
  }
}

template <typename Sum>
__device__ __forceinline__ void store_sums(const FusedJob& job, const ExpertBatch& batch, int strip,
                                           const BlockSums<Sum>& sums, std::byte* shared) {
  __half* first = job.sums + static_cast<size_t>(batch.first_row) * job.stride + strip * fused_tile;
  // Through shared memory, since a thread's halves would be scattered. The padding spreads them over the banks.
  auto* tile = reinterpret_cast<__half(*)[fused_tile + 8]>(shared);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4 * fours_per_thread; ++i) {
    const int2 place = place_of_sum(i);
    tile[place.x][place.y] = __float2half(static_cast<float>(sums[i / 64][i % 64]) * job.scale);
  }
  __syncthreads();
  const int output = threadIdx.x % 16 * 8;
#pragma unroll 4
  for (int row = threadIdx.x / 16; row < batch.row_count; row += thread_count / 16) {
    *reinterpret_cast<uint4*>(first + row * job.stride + output) = reinterpret_cast<const uint4&>(tile[row][output]);
  }
}

struct BlockWork {
  const FusedJob& job;
  int strip;
  ExpertBatch batch;
};

// Neighbouring blocks share what is too large to stay in the L2 cache: the weights, or for experts the rows.
__device__ __forceinline__ BlockWork find_work(const FusedLaunch& launch) {
  int index = 0;
  while (blockIdx.x >= launch.jobs[index].end_block) ++index;
  const FusedJob& job = launch.jobs[index];
  const int block = blockIdx.x - (index == 0 ? 0 : launch.jobs[index - 1].end_block);
  if (job.batches == nullptr) {
    const int first_row = block % job.batch_count * fused_tile;
    return {job, block / job.batch_count, {0, first_row, min(job.row_count - first_row, fused_tile)}};
  }
  await_inputs();
  const int strip_count = job.stride / fused_tile;
  return {job, block % strip_count, job.batches[block / strip_count]};
}

__device__ __forceinline__ float4* part_of(const FusedLaunch& launch, int part) {
  return launch.parts + (part * gridDim.x + blockIdx.x) * fours_per_thread * thread_count + threadIdx.x;
}

// blockIdx.y is the part of the inputs.
template <bool bytes>
__global__ void __launch_bounds__(thread_count, 2) fused_kernel(const __grid_constant__ FusedLaunch launch) {
  extern __shared__ __align__(16) std::byte unaligned[];
  std::byte* shared = unaligned + (-shared_address(unaligned) & (swizzle_alignment - 1));
  release_dependents();
  auto [job, strip, batch] = find_work(launch);
  if (batch.row_count == 0) return;

  constexpr int buffers = unit_buffers(bytes);
  constexpr int group_lines = bytes ? 1 : 2;
  const int warp = uniform_warp_index();
  const int first_unit = blockIdx.y * job.unit_count / gridDim.y;
  const int end_unit = (blockIdx.y + 1) * job.unit_count / gridDim.y;
  const uint32_t ring = shared_address(shared);
  std::byte* grid = shared + stage_count * stage_bytes;
  std::byte* units = grid + job.grid_bytes + warp * buffers * job.unit_bytes;
  // A warp past the last tile repeats that one, for sums that nobody reads.
  const int tile = min(strip * warp_count + warp, job.tile_count - 1);
  const std::byte* weights = job.weights + batch.expert * job.expert_bytes;
  const auto fetch_unit = [&](int unit) {
    if (unit >= end_unit) return;
    copy_range(shared_address(units + unit % buffers * job.unit_bytes),
               weights + size_t{unit_index(tile, unit, job.tile_count, job.unit_count)} * job.unit_bytes,
               job.unit_bytes, lane_index(), 32);
  };
  const int first_line = first_unit * job.unit_groups * group_lines;
  int lines_left = (end_unit - first_unit) * job.unit_groups * group_lines;
  const std::byte* rows =
      job.rows + (static_cast<size_t>(first_line) * job.row_capacity + batch.first_row) * line_bytes + 16 * threadIdx.x;
  const auto fetch_line = [&](int stage) {
    const int wanted = lines_left-- > 0 ? batch.row_count * line_bytes - 16 * static_cast<int>(threadIdx.x) : 0;
#pragma unroll
    for (int byte = 0; byte < stage_bytes; byte += 16 * thread_count) {
      if (byte < wanted) copy_async(ring + stage * stage_bytes + 16 * threadIdx.x + byte, rows + byte);
    }
    rows += job.row_capacity * line_bytes;
  };
  copy_range(shared_address(grid), job.grid, job.grid_bytes, threadIdx.x, thread_count);
  for (int i = 0; i < buffers; ++i) fetch_unit(first_unit + i);
  await_inputs();
  for (int stage = 0; stage < stage_count - 1; ++stage) {
    fetch_line(stage);
    commit_copies();
  }

  int stage = stage_count - 1;
  // Waits for the next line, and starts to replace the last.
  const auto advance = [&] {
    await_copies<stage_count - 2>();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    fence_shared_writes();
#endif
    __syncthreads();
    fetch_line(stage);
    stage = stage + 1 == stage_count ? 0 : stage + 1;
    return ring + stage * stage_bytes;
  };
  BlockSums<std::conditional_t<bytes, int, float>> sums = {};
#pragma unroll 1
  for (int unit = first_unit, group = 0; unit < end_unit;) {
    const uint32_t line = advance();
    std::conditional_t<bytes, ByteGroup, HalfGroup> decoded;
    decode_group(job.format, {units + unit % buffers * job.unit_bytes, grid, group, job.hash}, decoded);
    if (++group == job.unit_groups) {
      __syncwarp();
      fetch_unit(unit++ + buffers);
      group = 0;
    }
    commit_copies();
    multiply_line<0>(decoded, line, batch.row_count, sums);
    if constexpr (!bytes) {
      const uint32_t second = advance();
      commit_copies();
      multiply_line<8>(decoded, second, batch.row_count, sums);
    }
  }
  if (gridDim.y > 1) return store_part(part_of(launch, blockIdx.y), batch.row_count, sums);
  store_sums(job, batch, strip, sums, shared);
}

// blockIdx.y is the number of a thread's four sums.
__global__ void add_parts_kernel(const __grid_constant__ FusedLaunch launch) {
  release_dependents();
  const auto [job, strip, batch] = find_work(launch);
  await_inputs();
  if (place_of_sum(4 * blockIdx.y).x >= batch.row_count) return;
  float4 total = {};
#pragma unroll
  for (int part = 0; part < max_parts; ++part) {
    if (part < launch.part_count) total = total + __ldcg(part_of(launch, part) + blockIdx.y * thread_count);
  }
  const float sums[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int2 place = place_of_sum(4 * blockIdx.y + i);
    if (place.x < batch.row_count)
      job.sums[(batch.first_row + place.x) * job.stride + strip * fused_tile + place.y] =
          __float2half(sums[i] * job.scale);
  }
}

FusedJob describe(const FusedTask& task) {
  const PackedShape& shape = task.matrix.shape;
  return {.weights = task.matrix.weights,
          .grid = task.matrix.grid,
          .rows = task.operand.values,
          .batches = task.batches,
          .expert_bytes = shape.weight_bytes(),
          .hash = codebook_hash(shape.codebook),
          .format = format_number(shape),
          .grid_bytes = grid_bytes(shape.type),
          .unit_bytes = shape.unit_bytes(),
          .unit_groups = shape.unit_groups(),
          .unit_count = shape.unit_count(),
          .tile_count = shape.tile_count(),
          .row_count = task.row_count,
          .row_capacity = task.operand.row_capacity,
          .stride = shape.padded_outputs(),
          .batch_count = task.batches != nullptr ? task.batch_count : divide_up(task.row_count, fused_tile),
          .scale = (task.operand.form == OperandForm::bytes ? mul1_byte_scale : 1) / sum_headroom(task.operand)};
}

// Into how many parts the inputs are best cut. Times are counted in groups.
int choose_parts(int block_count, int group_count, int resident_blocks, int most) {
  constexpr double start_and_end = 3;
  constexpr double part_of_a_tile = 0.04;  // Written, and read again.
  int best = 1;
  double least = std::numeric_limits<double>::infinity();
  for (int parts = 1; parts <= most; ++parts) {
    const double time =
        divide_up(block_count * parts, resident_blocks) * (divide_up(group_count, parts) + start_and_end) +
        (parts > 1 ? start_and_end + part_of_a_tile * block_count * parts : 0);
    if (time < least) best = parts, least = time;
  }
  return best;
}

// The tasks whose operands have one form, as one launch.
void multiply_alike(const Queue& queue, std::span<const FusedTask> tasks, bool bytes, std::span<std::byte>& space,
                    std::span<std::byte> scratch) {
  FusedLaunch work = {.parts = reinterpret_cast<float4*>(scratch.data())};
  int count = 0;
  int block_count = 0;
  int weight_bytes = 0;
  int most_parts = max_parts;
  for (const FusedTask& task : tasks) {
    if ((task.operand.form == OperandForm::bytes) != bytes) continue;
    FusedJob& job = work.jobs[count++] = describe(task);
    job.end_block = block_count += job.batch_count * (job.stride / fused_tile);
    job.sums = take<__half>(space, static_cast<size_t>(job.row_count) * job.stride);
    *task.product = {.sums = job.sums,
                     .stride = job.stride,
                     .half_precision = true,
                     .output_count = task.matrix.shape.outputs,
                     .output_scales = task.matrix.output_scales};
    weight_bytes = std::max(weight_bytes, job.grid_bytes + warp_count * unit_buffers(bytes) * job.unit_bytes);
    most_parts = std::min(most_parts, task.batches != nullptr ? 1 : job.unit_count);
  }
  if (count == 0) return;
  const int shared_bytes = swizzle_alignment + stage_count * stage_bytes + weight_bytes;
  const int resident_blocks = queue.multiprocessor_count * (2 * shared_bytes < queue.shared_bytes_limit ? 2 : 1);
  most_parts = std::min<size_t>(most_parts, scratch.size() / (sizeof(float) * fused_tile * fused_tile) / block_count);
  work.part_count =
      choose_parts(block_count, work.jobs[0].unit_count * work.jobs[0].unit_groups, resident_blocks, most_parts);
  launch(queue, bytes ? fused_kernel<true> : fused_kernel<false>,
         {dim3(block_count, work.part_count), thread_count, shared_bytes}, work);
  if (work.part_count > 1) launch(queue, add_parts_kernel, {dim3(block_count, fours_per_thread), thread_count}, work);
}

}  // namespace

void multiply_fused(const Queue& queue, std::span<const FusedTask> tasks, std::span<std::byte> space,
                    std::span<std::byte> scratch) {
  for (const bool bytes : {true, false}) multiply_alike(queue, tasks, bytes, space, scratch);
}

}  // namespace pergola::cuda
