#pragma once

#include "backend/cuda/matrix/narrow_sums.cuh"

// Each warp streams its own tile of 32 outputs through a private ring in shared memory, so no warp waits for another,
// and the ring starts to fill before await_inputs, while earlier kernels still run. Neighbouring warps form a team that
// walks the same inputs, sharing the operand in the L1 cache. Teams cut the matrix's (strip, unit) pairs into equal
// ranges, and where a range ends inside a strip the sums are left in parts for the reader to add.
namespace pergola::cuda {

// Stores a tile's totals as one part of its sums, and zeros for the later parts if it is the strip's last.
template <int row_tiles>
__device__ __forceinline__ void store_totals(const NarrowJob& job, const WarpRange& range, bool last,
                                             const Totals<row_tiles>& totals) {
  const int tile = (range.strip << job.team_shift) + range.member;
  if (tile >= job.tile_count) return;
  // Read afresh, so that the addresses below are not computed ahead and held in registers through the main loop.
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
#pragma unroll
  for (int i = 0; i < 2 * row_tiles; ++i) {
    const int row = range.first_row + i / 2 * 8 + 2 * (lane & 3) + i % 2;
    if (row > range.last_row) continue;
    const unsigned offset = range.part * job.part_stride + row * job.stride + tile * tile_outputs + lane / 4;
    const auto total = [&](int j) {
      return totals.sums[j / 2][i / 2][j % 2 * 2 + i % 2] + totals.offsets[i / 2][i % 2];
    };
    float* sums = job.sums + offset;
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[8 * j] = total(j);
#pragma unroll 1
    for (int part = range.part + 1; last && part < job.part_count; ++part) {
      sums += job.part_stride;
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[8 * j] = 0;
    }
  }
}

template <typename Format, int row_tiles, typename Sums = Totals<row_tiles>>
__device__ __forceinline__ void multiply_range(const NarrowJob& job, WarpRange range, int warp, std::byte* shared) {
  constexpr int unit_bytes = Format::shape.unit_bytes();
  constexpr int unit_groups = Format::shape.unit_groups();
  std::byte* grid = shared + ring_barrier_bytes;
  WeightRing<unit_bytes> ring(job, range, grid + grid_bytes(Format::shape.type) + warp * job.stage_count * unit_bytes,
                              reinterpret_cast<uint64_t*>(shared) + warp * max_ring_stages);
  if constexpr (grid_bytes(Format::shape.type) != 0) {
    ring.await_earlier_copies();
    __syncthreads();
  }
  for (; range.count > 0; ++range.strip, range.unit = 0, range.part = 0) {
    const int unit_count = min(range.count, job.unit_count - range.unit);
    range.count -= unit_count;
    OperandStream<Format::shape.sums_bytes() ? 1 : 2, row_tiles> stream(job, range, range.unit * unit_groups);
    await_inputs();
    release_dependents();
    // A trip to the L2 cache takes most of a round, so the operand is a group ahead where there are registers for that.
    constexpr bool ahead = row_tiles == 1;
    decltype(stream.next()) next = {};
    if constexpr (ahead) next = stream.next();
    ring.fill(job.stage_count);
    Sums totals = {};
#pragma unroll 1
    for (int left = unit_count; left > 0; --left) {
      // Finer types are bound by memory, and unrolled they would run out of registers.
#pragma unroll(Format::shape.coarse() ? 2 : 1)
      for (int group = 0; group < unit_groups; ++group) {
        const auto operand = ahead ? std::exchange(next, stream.next()) : stream.next();
        accumulate(Format({ring.front(), grid, group, job.hash}), operand, totals);
      }
      ring.refill();
    }
    store_totals(job, range, range.unit + unit_count == job.unit_count, in_tiles(totals));
  }
}

// Two blocks fit on a multiprocessor, and with 8 rows leave registers for the small kernel that follows.
template <int row_tiles>
__global__ void __maxnreg__(row_tiles == 1 ? 104 : 128) narrow_kernel(const __grid_constant__ NarrowLaunch launch) {
  extern __shared__ __align__(128) std::byte shared[];
  if (!launch.releases_late) release_dependents();
  int index = 0;
  while (blockIdx.x >= launch.jobs[index].end_block) ++index;
  const NarrowJob& job = launch.jobs[index];
  const int warp = uniform_warp_index();
  const unsigned block = blockIdx.x - (index == 0 ? 0 : launch.jobs[index - 1].end_block);
  const unsigned batch = block / job.batch_blocks;
  const unsigned team = ((block - batch * job.batch_blocks) * narrow_warps + warp) >> job.team_shift;
  const unsigned work = job.strip_count * job.unit_count;
  const unsigned first = team * work / job.team_count;

  WarpRange range;
  range.weights = job.weights;
  range.member = warp & ((1 << job.team_shift) - 1);
  range.strip = first / job.unit_count;
  range.unit = first - range.strip * job.unit_count;
  range.count = team < job.team_count ? (team + 1) * work / job.team_count - first : 0;
  range.part = team - team_of_unit(range.strip * job.unit_count, work, job.team_count);
  range.first_row = batch * job.batch_rows;
  range.last_row = min(range.first_row + job.batch_rows, job.row_count) - 1;

  if (job.grid_bytes != 0) {
    copy_range(shared_address(shared + ring_barrier_bytes), job.grid, job.grid_bytes, threadIdx.x, narrow_warps * 32);
    commit_copies();
  }
  if (job.experts != nullptr) {
    if (!job.experts_settled) await_inputs();
    range.weights += __shfl_sync(whole_warp, __ldcg(job.experts + batch), 0) * job.expert_bytes;
  }
  visit_format(job.format, [&](auto format) __attribute__((always_inline)) {
    using Format = typename decltype(format)::type;
    if constexpr (Format::shape.sums_bytes() && row_tiles == 1) {
      if (range.first_row == range.last_row) return multiply_range<Format, 1, LoneTotals>(job, range, warp, shared);
    }
    multiply_range<Format, row_tiles>(job, range, warp, shared);
  });
}

}  // namespace pergola::cuda
