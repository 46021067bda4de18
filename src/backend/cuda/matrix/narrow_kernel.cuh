#pragma once

#include "backend/cuda/matrix/formats.cuh"
#include "backend/cuda/matrix/weight_ring.cuh"

// Each warp streams its own tile of 32 outputs through a private ring in shared memory, so there are no barriers, and
// the ring fills before await_inputs, while earlier kernels still run. Neighbouring warps form a team that walks the
// same inputs, sharing the operand in the L1 cache. Teams cut the matrix's (strip, unit) pairs into equal ranges, and
// where a range ends inside a strip the sums are left in parts for the reader to add.
namespace pergola::cuda {

// A lane's share of one group of the operand: 32 inputs of row g in each tile of 8 rows, in pieces of 16 bytes, and the
// scales of rows 2t and 2t + 1, whose sums it holds.
template <int element_bytes, int row_tiles>
struct OperandGroup {
  uint4 pieces[row_tiles][2 * element_bytes];
  float2 scales[row_tiles][2];

  __device__ __forceinline__ uint32_t word(int rows, int piece, int index) const {
    const uint4& words = pieces[rows][piece];
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
  }
};

template <int element_bytes, int row_tiles>
class OperandStream {
 public:
  __device__ __forceinline__ OperandStream(const NarrowJob& job, const WarpRange& range, int group)
      : value_step_(held(job.row_capacity * group_size * element_bytes / 16)), scale_step_(held(job.row_capacity)) {
    const int quad = lane_index() & 3;
#pragma unroll
    for (int i = 0; i < row_tiles; ++i) {
      const int row = min(range.first_row + 8 * i + lane_index() / 4, range.last_row);
      values_[i] = reinterpret_cast<const uint4*>(
          job.operand + fragment_offset(row, group, 16 * quad, element_bytes, job.row_capacity));
    }
    // Rows past the last have sums that are never stored, so any scale will do for them.
    scales_ = job.group_scales + group * job.row_capacity + range.first_row + 2 * quad;
  }

  // After the last group this reads the next part of the workspace, to no effect.
  __device__ __forceinline__ OperandGroup<element_bytes, row_tiles> next() {
    OperandGroup<element_bytes, row_tiles> group;
#pragma unroll
    for (int i = 0; i < row_tiles; ++i) {
#pragma unroll
      for (int piece = 0; piece < 2 * element_bytes; ++piece) group.pieces[i][piece] = values_[i][32 * piece];
      group.scales[i][0] = scales_[8 * i];
      group.scales[i][1] = scales_[8 * i + 1];
      values_[i] += value_step_;
    }
    scales_ += scale_step_;
    return group;
  }

 private:
  const uint4* values_[row_tiles];
  const float2* scales_;
  uint32_t value_step_, scale_step_;
};

template <int row_tiles>
struct Totals {
  float sums[2][row_tiles][4];  // [tile of 16 outputs][tile of 8 rows]
  float offsets[row_tiles][2];  // What mul1 adds to all the sums of a row.
};

// totals += one group's products.
template <typename Format, int element_bytes, int row_tiles>
__device__ __forceinline__ void accumulate(const Format& format, const OperandGroup<element_bytes, row_tiles>& operand,
                                           Totals<row_tiles>& totals) {
  const auto& scales = operand.scales;
  std::conditional_t<element_bytes == 1, int, float> sums[2][row_tiles][4] = {};
  if constexpr (element_bytes == 1) {
    // A mul1 weight is affine in the sum of its hash's bytes. Against inputs repeated four times, the tensor core
    // takes that sum and the dot product at once.
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      uint32_t hashes[2][2][16];
      format.hashes(0, piece, hashes[0]);
      format.hashes(1, piece, hashes[1]);
#pragma unroll
      for (int i = 0; i < 16; i += 2) {
#pragma unroll
        for (int rows = 0; rows < row_tiles; ++rows) {
          const uint32_t inputs = operand.word(rows, piece, i / 4);
          const uint32_t first = __byte_perm(inputs, 0, 0x1111 * (i % 4));
          const uint32_t second = __byte_perm(inputs, 0, 0x1111 * (i % 4 + 1));
#pragma unroll
          for (int tile = 0; tile < 2; ++tile) {
            const auto& h = hashes[tile];
            mma_mixed_bytes(sums[tile][rows], {h[0][i], h[1][i], h[0][i + 1], h[1][i + 1]}, first, second);
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * row_tiles; ++i) totals.offsets[i / 2][i % 2] += scales[i / 2][i % 2].y;
  } else {
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      HalfRun w[2];
      format.halves(tile, w);
#pragma unroll
      for (int i = 0; i < 16; i += 2) {
#pragma unroll
        for (int rows = 0; rows < row_tiles; ++rows) {
          mma_half(sums[tile][rows], {w[0][i], w[1][i], w[0][i + 1], w[1][i + 1]}, operand.word(rows, i / 4, i % 4),
                   operand.word(rows, i / 4, i % 4 + 1));
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 8 * row_tiles; ++i) {
    float& total = totals.sums[i / 4 % 2][i / 8][i % 4];
    total = fmaf(static_cast<float>(sums[i / 4 % 2][i / 8][i % 4]), scales[i / 8][i % 2].x, total);
  }
}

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
    if (job.half_sums) {
#pragma unroll
      for (int j = 0; j < 4; ++j) (static_cast<__half*>(job.sums) + offset)[8 * j] = __float2half(total(j));
      continue;
    }
    float* sums = static_cast<float*>(job.sums) + offset;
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

template <typename Format, int row_tiles>
__device__ __forceinline__ void multiply_range(const NarrowJob& job, WarpRange range, int warp, std::byte* shared) {
  constexpr int unit_bytes = Format::shape.unit_bytes();
  constexpr int unit_groups = Format::shape.unit_groups();
  std::byte* grid = shared + ring_barrier_bytes;
  WeightRing<unit_bytes> ring(job, range, grid + grid_bytes(Format::shape.type) + warp * job.stage_count * unit_bytes,
                              reinterpret_cast<uint64_t*>(shared) + warp * max_ring_stages);
  for (; range.count > 0; ++range.strip, range.unit = 0, range.part = 0) {
    const int unit_count = min(range.count, job.unit_count - range.unit);
    range.count -= unit_count;
    OperandStream<Format::shape.sums_bytes() ? 1 : 2, row_tiles> stream(job, range, range.unit * unit_groups);
    await_inputs();
    // A trip to the L2 cache takes most of a round, so the operand is a group ahead where there are registers for that.
    constexpr bool ahead = row_tiles == 1;
    decltype(stream.next()) next = {};
    if constexpr (ahead) next = stream.next();
    Totals<row_tiles> totals = {};
#pragma unroll 1
    for (int left = unit_count; left > 0; --left) {
#pragma unroll 1
      for (int group = 0; group < unit_groups; ++group) {
        const auto operand = ahead ? std::exchange(next, stream.next()) : stream.next();
        accumulate(Format({ring.front(), grid, group, job.hash}), operand, totals);
      }
      ring.refill();
    }
    store_totals(job, range, range.unit + unit_count == job.unit_count, totals);
  }
}

// Two blocks fit on a multiprocessor, and with 8 rows leave registers for the small kernel that follows.
template <int row_tiles>
__global__ void __maxnreg__(row_tiles == 1 ? 104 : 128) narrow_kernel(const __grid_constant__ NarrowLaunch launch) {
  extern __shared__ __align__(128) std::byte shared[];
  release_dependents();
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

  stage_grid(shared + ring_barrier_bytes, job.grid, job.grid_bytes);
  if (range.count == 0) return await_inputs();
  if (job.experts != nullptr) {
    await_inputs();
    const int expert = __shfl_sync(whole_warp, job.experts[batch], 0);
    if (expert < 0) return;
    range.weights += expert * job.expert_bytes;
  }
  visit_format(job.format, [&](auto format) {
    multiply_range<typename decltype(format)::type, row_tiles>(job, range, warp, shared);
  });
}

}  // namespace pergola::cuda
