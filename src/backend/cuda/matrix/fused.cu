// A block of four warps takes a tile of 128 rows and a strip of 128 outputs. It decodes and multiplies in turn, and a
// second block on its multiprocessor does the one while it does the other.
#include <algorithm>
#include <limits>

#include "backend/cuda/matrix/fused_feed.cuh"
#include "backend/cuda/workspace.h"

namespace pergola::cuda {
namespace {

using namespace fused;

constexpr int max_parts = 10;
constexpr int swizzle_alignment = 1024;

struct FusedLaunch {
  FusedJob jobs[max_siblings];
  float4* parts;  // [part][block][8 rows][tile of 16 outputs][thread]
  uint32_t zero;
  int part_count;
  int part_fours;  // Of a thread in one part.
};

// [tile of 16 outputs][8 rows][output g or g + 8][row 2t or 2t + 1], the last three as one index.
template <typename Sum>
using BlockSums = Sum[2][64];

template <typename Sum>
__device__ __forceinline__ void await_sums([[maybe_unused]] BlockSums<Sum>& sums) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  await_products<0>();
#pragma unroll
  for (int i = 0; i < 128; ++i) pin(sums[i / 64][i % 64]);
#endif
}

// sums += one line of the rows times the weights' words from `first` on, once await_sums has returned.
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

// Where a thread's sum of that number lies in its block's tile, as (row, output).
__device__ __forceinline__ int2 place_of_sum(int i) {
  return {2 * (lane_index() & 3) + i % 64 / 4 * 8 + i % 2,
          warp_index() * tile_outputs + lane_index() / 4 + i / 64 * 16 + i / 2 % 2 * 8};
}

// The number of the first sum of a part's four.
constexpr int first_of_four(int four) { return four % 2 * 64 + four / 2 * 4; }

template <typename Sum>
__device__ __forceinline__ void store_part(float4* part, int row_count, const BlockSums<Sum>& sums) {
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const auto sum = [&](int j) { return static_cast<float>(sums[i % 2][first_of_four(i) % 64 + j]); };
    if (i / 2 * 8 < row_count) part[i * thread_count] = {sum(0), sum(1), sum(2), sum(3)};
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
  for (int i = 0; i < 128; ++i) {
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
  int job;  // Not a reference, which would be read through generic loads.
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
    return {index, block / job.batch_count, {0, first_row, min(job.row_count - first_row, fused_tile)}};
  }
  await_inputs();
  const int strip_count = job.stride / fused_tile;
  // The shuffles tell the compiler that a warp stays together.
  const int4 batch = reinterpret_cast<const int4*>(job.batches)[block / strip_count];
  const auto uniform = [](int value) { return __shfl_sync(whole_warp, value, 0); };
  return {index, block % strip_count, {uniform(batch.x), uniform(batch.y), uniform(batch.z)}};
}

__device__ __forceinline__ float4* part_of(const FusedLaunch& launch, int part) {
  return launch.parts + (part * gridDim.x + blockIdx.x) * launch.part_fours * thread_count + threadIdx.x;
}

// The format is chosen anew for each group, which keeps the code of all forty small.
__device__ __forceinline__ void multiply_halves(const FusedJob& job, Feed& feed, int unit_count, int row_count,
                                                const std::byte* grid, BlockSums<float>& sums) {
#pragma unroll 1
  for (int group = 0; unit_count > 0;) {
    uint32_t line = feed.next_line();
    HalfGroup decoded;
    if (feed.has_tile()) {
      decode_halves(job.format, {feed.unit(), grid, group, job.hash}, decoded);
    } else {
      // Nobody reads this warp's sums. Plain zeros would be set ahead of the branch, for every warp.
#pragma unroll
      for (int i = 0; i < 64; ++i) asm volatile("mov.b32 %0, 0;" : "=r"(decoded[i % 2][i / 2 % 2][i / 4]));
    }
    if (++group == job.unit_groups) feed.replace_unit(), group = 0, --unit_count;
    Feed::end_line();
    multiply_line<0>(decoded, line, row_count, sums);
    await_sums(sums);
    line = feed.next_line();
    Feed::end_line();
    multiply_line<8>(decoded, line, row_count, sums);
    await_sums(sums);
  }
}

// On Hopper a unit is decoded while the last is multiplied, for which halves would take too many registers.
template <typename Format>
__device__ __forceinline__ void multiply_bytes(Feed& feed, int unit_count, int row_count,
                                               [[maybe_unused]] uint32_t zero, BlockSums<int>& sums) {
  ByteGroup weights = {};
#pragma unroll 1
  for (; unit_count > 0; --unit_count) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    ByteGroup decoded;
    decode_bytes(Format({feed.unit()}), decoded);
    feed.replace_unit();
    await_sums(sums);
    const uint32_t line = feed.next_line();
    // This is a copy. Reading the old words keeps the assembler from decoding into them while they are in use.
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      uint32_t& word = weights[i / 16][i / 8 % 2][i % 8];
      word = (word & zero) | decoded[i / 16][i / 8 % 2][i % 8];
    }
#else
    const uint32_t line = feed.next_line();
    decode_bytes(Format({feed.unit()}), weights);
    feed.replace_unit();
    Feed::end_line();
#endif
    multiply_line<0>(weights, line, row_count, sums);
  }
  await_sums(sums);
}

// blockIdx.y is the part of the inputs.
template <bool bytes>
__global__ void __launch_bounds__(thread_count, 2) fused_kernel(const __grid_constant__ FusedLaunch launch) {
  extern __shared__ __align__(16) std::byte unaligned[];
  std::byte* shared = unaligned + (-shared_address(unaligned) & (swizzle_alignment - 1));
  release_dependents();
  const BlockWork work = find_work(launch);
  const FusedJob& job = launch.jobs[work.job];
  const int row_count = work.batch.row_count;
  if (row_count == 0) return;

  const int first_unit = blockIdx.y * job.unit_count / gridDim.y;
  const int unit_count = (blockIdx.y + 1) * job.unit_count / gridDim.y - first_unit;
  Feed feed(job, work.batch, work.strip, first_unit, first_unit + unit_count, job.unit_groups * (bytes ? 1 : 2),
            shared);
  BlockSums<std::conditional_t<bytes, int, float>> sums = {};
  if constexpr (bytes) {
    visit_byte_format(job.format, [&](auto format) __attribute__((always_inline)) {
      multiply_bytes<typename decltype(format)::type>(feed, unit_count, row_count, launch.zero, sums);
    });
  } else {
    multiply_halves(job, feed, unit_count, row_count, shared + stage_count * stage_bytes, sums);
  }
  if (gridDim.y > 1) return store_part(part_of(launch, blockIdx.y), row_count, sums);
  store_sums(job, work.batch, work.strip, sums, shared);
}

// blockIdx.y is the number of a thread's four sums.
__global__ void add_parts_kernel(const __grid_constant__ FusedLaunch launch) {
  release_dependents();
  const auto [index, strip, batch] = find_work(launch);
  const FusedJob& job = launch.jobs[index];
  await_inputs();
  if (place_of_sum(first_of_four(blockIdx.y)).x >= batch.row_count) return;
  float4 total = {};
#pragma unroll
  for (int part = 0; part < max_parts; ++part) {
    if (part < launch.part_count) total = total + __ldcg(part_of(launch, part) + blockIdx.y * thread_count);
  }
  const float sums[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int2 place = place_of_sum(first_of_four(blockIdx.y) + i);
    if (place.x < batch.row_count)
      job.sums[(batch.first_row + place.x) * job.stride + strip * fused_tile + place.y] =
          __float2half(sums[i] * job.scale);
  }
}

constexpr int fixed_bytes = swizzle_alignment + stage_count * stage_bytes;

FusedJob describe(const Queue& queue, const FusedTask& task) {
  const PackedShape& shape = task.matrix.shape;
  const bool bytes = task.operand.form == OperandForm::bytes;
  const int room = std::min(queue.shared_bytes_limit - 1024, 111 << 10) - fixed_bytes - grid_bytes(shape.type);
  const int unit_buffers = queue.bulk_copies ? std::min(room / (warp_count * shape.unit_bytes()), +max_unit_buffers)
                           : bytes           ? 2
                                             : 1;
  return {.weights = task.matrix.weights,
          .grid = task.matrix.grid,
          .rows = task.operand.values,
          .batches = task.batches,
          .expert_bytes = task.matrix.stack_stride(),
          .hash = codebook_hash(shape.codebook),
          .format = format_number(shape),
          .grid_bytes = grid_bytes(shape.type),
          .unit_bytes = shape.unit_bytes(),
          .unit_groups = shape.unit_groups(),
          .unit_count = shape.unit_count(),
          .tile_count = shape.tile_count(),
          .unit_buffers = unit_buffers,
          .row_count = task.row_count,
          .row_capacity = task.operand.row_capacity,
          .stride = shape.padded_outputs(),
          .batch_count = task.batches != nullptr ? task.batch_count : divide_up(task.row_count, fused_tile),
          .scale = (bytes ? mul1_byte_scale : 1) / sum_headroom(task.operand)};
}

// Into how many parts the inputs are best cut. Times are counted in groups.
int choose_parts(int block_count, int group_count, int part_fours, int resident_blocks, int most) {
  constexpr double start_and_end = 4;
  const double part_of_a_tile = 0.001 * part_fours;  // Written, and read again.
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
    FusedJob& job = work.jobs[count++] = describe(queue, task);
    job.end_block = block_count += job.batch_count * (job.stride / fused_tile);
    job.sums = take<__half>(space, static_cast<size_t>(job.row_count) * job.stride);
    *task.product = {.sums = job.sums,
                     .stride = job.stride,
                     .half_precision = true,
                     .output_count = task.matrix.shape.outputs,
                     .output_scales = task.matrix.output_scales};
    weight_bytes = std::max(weight_bytes, job.grid_bytes + warp_count * job.unit_buffers * job.unit_bytes);
    most_parts = std::min(most_parts, task.batches != nullptr ? 1 : job.unit_count);
  }
  if (count == 0) return;
  work.part_fours = 2 * divide_up(std::min(work.jobs[0].row_count, +fused_tile), 8);
  const int shared_bytes = fixed_bytes + weight_bytes;
  const int resident_blocks = queue.multiprocessor_count * (2 * shared_bytes < queue.shared_bytes_limit ? 2 : 1);
  most_parts =
      std::min<size_t>(most_parts, scratch.size() / (sizeof(float4) * work.part_fours * thread_count) / block_count);
  work.part_count = choose_parts(block_count, work.jobs[0].unit_count * work.jobs[0].unit_groups, work.part_fours,
                                 resident_blocks, most_parts);
  launch(queue, bytes ? fused_kernel<true> : fused_kernel<false>,
         {dim3(block_count, work.part_count), thread_count, shared_bytes}, work);
  if (work.part_count > 1) launch(queue, add_parts_kernel, {dim3(block_count, work.part_fours), thread_count}, work);
}

}  // namespace

void multiply_fused(const Queue& queue, std::span<const FusedTask> tasks, std::span<std::byte> space,
                    std::span<std::byte> scratch) {
  for (const bool bytes : {true, false}) multiply_alike(queue, tasks, bytes, space, scratch);
}

}  // namespace pergola::cuda
