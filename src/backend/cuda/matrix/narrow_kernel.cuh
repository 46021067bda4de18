#pragma once

#include "backend/cuda/matrix/formats.cuh"
#include "backend/cuda/matrix/narrow_job.cuh"

// Each warp streams its own tile of 32 outputs through a private ring in shared memory, so there are no barriers, and
// the ring fills before await_inputs, while earlier kernels still run. Neighbouring warps form a team that walks the
// same inputs, sharing the operand in the L1 cache. Teams cut the matrix's (strip, unit) pairs into equal ranges, and
// where a range ends inside a strip the sums are left in parts for the reader to add.
namespace pergola::cuda {

// A lane's share of one group of the operand: 32 inputs of row g in each tile of 8 rows, and the scales of the rows
// 2t and 2t + 1, whose sums it holds.
template <int row_tiles>
struct OperandFragment {
  uint4 values[row_tiles][4];
  float2 scales[row_tiles][2];
};

template <int element_bytes, int row_tiles>
class OperandCursor {
 public:
  __device__ __forceinline__ OperandCursor(const NarrowJob& job, int first_row, int last_row) : job_(job) {
    group_bytes_ = job.row_capacity * group_size * element_bytes;
#pragma unroll
    for (int i = 0; i < row_tiles; ++i) {
      const int quad = lane_index() & 3;
      const int row = min(first_row + 8 * i + lane_index() / 4, last_row);
      value_offsets_[i] = fragment_offset(row, 0, 16 * quad, element_bytes, job.row_capacity);
      scale_rows_[i][0] = min(first_row + 8 * i + 2 * quad, last_row);
      scale_rows_[i][1] = min(first_row + 8 * i + 2 * quad + 1, last_row);
    }
  }

  __device__ __forceinline__ void load(int group, OperandFragment<row_tiles>& fragment) const {
    const std::byte* values = job_.operand + group * group_bytes_;
    const float2* scales = job_.group_scales + group * job_.row_capacity;
#pragma unroll
    for (int i = 0; i < row_tiles; ++i) {
      const auto* pieces = reinterpret_cast<const uint4*>(values + value_offsets_[i]);
#pragma unroll
      for (int piece = 0; piece < 2 * element_bytes; ++piece) fragment.values[i][piece] = pieces[32 * piece];
      fragment.scales[i][0] = scales[scale_rows_[i][0]];
      fragment.scales[i][1] = scales[scale_rows_[i][1]];
    }
  }

 private:
  const NarrowJob& job_;
  uint32_t group_bytes_;
  uint32_t value_offsets_[row_tiles];
  int scale_rows_[row_tiles][2];
};

__device__ __forceinline__ uint32_t word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// totals += one group's products.
template <typename Format, int row_tiles>
__device__ __forceinline__ void accumulate(const Format& format, const OperandFragment<row_tiles>& operand,
                                           float (&totals)[2][row_tiles][4]) {
  if constexpr (Format::shape.sums_bytes()) {
    // A mul1 weight is affine in the sum of its hash's bytes. Against inputs repeated four times, the tensor core
    // takes that sum and the dot product at once.
    int sums[2][row_tiles][4] = {};
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      uint32_t hashes[2][2][16];
      format.hashes(0, part, hashes[0]);
      format.hashes(1, part, hashes[1]);
#pragma unroll
      for (int i = 0; i < 16; i += 2) {
#pragma unroll
        for (int rows = 0; rows < row_tiles; ++rows) {
          const uint32_t inputs = word_of(operand.values[rows][part], i / 4);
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
    for (int i = 0; i < 8 * row_tiles; ++i) {
      const float2 scale = operand.scales[i / 8][i % 2];
      float& total = totals[i / 4 % 2][i / 8][i % 4];
      const auto sum = static_cast<float>(sums[i / 4 % 2][i / 8][i % 4]);
      total = __fadd_rn(total, fmaf(sum, __fmul_rn(scale.x, mul1_slope), __fmul_rn(scale.y, mul1_offset)));
    }
  } else {
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      HalfRun weights[2];
      format.halves(tile, weights);
#pragma unroll
      for (int rows = 0; rows < row_tiles; ++rows) {
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < 16; i += 2) {
          const uint4& inputs = operand.values[rows][i / 4];
          mma_half(sums, {weights[0][i], weights[1][i], weights[0][i + 1], weights[1][i + 1]}, word_of(inputs, i % 4),
                   word_of(inputs, i % 4 + 1));
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          totals[tile][rows][i] = fmaf(sums[i], operand.scales[rows][i % 2].x, totals[tile][rows][i]);
        }
      }
    }
  }
}

// A warp's share of a job. All of it is the same in every lane.
struct WarpRange {
  const std::byte* weights;
  int member;  // Of its team.
  int strip, unit, count;
  int part;  // Of the first strip's sums.
  int first_row, last_row;
};

// A warp's queue of units on their way into shared memory.
template <int unit_bytes>
class WeightRing {
 public:
  __device__ __forceinline__ WeightRing(const NarrowJob& job, const WarpRange& range, std::byte* ring)
      : job_(job), range_(range), ring_(ring) {
    seek();
#pragma unroll 1
    for (int i = 0; i < job.stage_count; ++i) refill();
    const int ahead = min(min(range_.count, job.unit_count - range_.unit), job.prefetch_units);
    if (ahead > 0 && lane_index() == 0) prefetch(source_, ahead * unit_bytes);
  }

  // The oldest unit, once it is there.
  __device__ __forceinline__ const std::byte* front() const {
    if (job_.stage_count == 3) {
      await_copies<2>();
    } else if (job_.stage_count == 2) {
      await_copies<1>();
    } else if (job_.stage_count >= 5) {
      await_copies<4>();
    } else if (job_.stage_count == 4) {
      await_copies<3>();
    } else {
      await_copies<0>();
    }
    __syncwarp();
    return ring_ + offset_;
  }

  // Replaces the oldest unit with the next of the range.
  __device__ __forceinline__ void refill() {
    __syncwarp();
    if (range_.count > 0) {
      const uint32_t destination = shared_address(ring_ + offset_) + 16 * lane_index();
#pragma unroll
      for (int i = 0; i < unit_bytes; i += 512) {
        // No evict-first hint: with one, ptxas 13.0 turns some of these copies into illegal instructions.
        if (i + 512 <= unit_bytes || i + 16 * lane_index() < unit_bytes) copy_async(destination + i, source_ + i);
      }
      source_ += unit_bytes;
      --range_.count;
      if (++range_.unit == job_.unit_count) {
        range_.unit = 0;
        ++range_.strip;
        seek();
      }
    }
    commit_copies();
    offset_ += unit_bytes;
    if (offset_ == job_.stage_count * unit_bytes) offset_ = 0;
  }

 private:
  __device__ __forceinline__ void seek() {
    // A warp past the last tile repeats that one, and stores nothing.
    unsigned tile = min((range_.strip << job_.team_shift) + range_.member, job_.tile_count - 1);
    if (job_.groups != nullptr) tile = __ldg(job_.groups + tile / 4) * 4 + tile % 4;
    source_ =
        range_.weights + static_cast<size_t>(tile * job_.unit_count + range_.unit) * unit_bytes + 16 * lane_index();
  }

  const NarrowJob& job_;
  WarpRange range_;  // What is still to be asked for.
  const std::byte* source_;
  std::byte* ring_;
  int offset_ = 0;
};

// Stores a tile's totals as one part of its sums, and zeros for the later parts if it is the strip's last.
template <int row_tiles>
__device__ __forceinline__ void store_totals(const NarrowJob& job, const WarpRange& range, bool last,
                                             float (&totals)[2][row_tiles][4]) {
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
    const auto total = [&](int j) { return totals[j / 2][i / 2][j % 2 * 2 + i % 2]; };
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
  WeightRing<unit_bytes> ring(job, range,
                              shared + grid_bytes(Format::shape.type) + warp * job.stage_count * unit_bytes);
  const OperandCursor<Format::shape.sums_bytes() ? 1 : 2, row_tiles> cursor(job, range.first_row, range.last_row);
  await_inputs();

  OperandFragment<row_tiles> next;
  cursor.load(range.unit * unit_groups, next);
  for (; range.count > 0; ++range.strip, range.unit = 0, range.part = 0) {
    const int end = min(range.unit + range.count, job.unit_count);
    range.count -= end - range.unit;
    float totals[2][row_tiles][4] = {};
#pragma unroll 1
    for (int unit = range.unit; unit < end; ++unit) {
      const std::byte* front = ring.front();
#pragma unroll 1
      for (int group = 0; group < unit_groups; ++group) {
        const OperandFragment<row_tiles> operand = next;
        const bool wraps = group + 1 == unit_groups && unit + 1 == job.unit_count;
        cursor.load(wraps ? 0 : unit * unit_groups + group + 1, next);
        accumulate(Format({front, shared, group, job.hash}), operand, totals);
      }
      ring.refill();
    }
    store_totals(job, range, end == job.unit_count, totals);
  }
}

// Two blocks share a multiprocessor, the running kernel's and the next one's, and leave registers for what lies
// between.
template <int row_tiles>
__global__ void __maxnreg__(row_tiles == 1 ? 96 : 128) narrow_kernel(const __grid_constant__ NarrowLaunch launch) {
  extern __shared__ __align__(16) std::byte shared[];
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

  stage_grid(shared, job.grid, job.grid_bytes);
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
