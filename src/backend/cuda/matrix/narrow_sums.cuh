#pragma once

#include "backend/cuda/matrix/formats.cuh"
#include "backend/cuda/matrix/weight_ring.cuh"

// The narrow kernel's arithmetic: one group of weights times one group of the operand.
namespace pergola::cuda {

// A lane's share of one group of the operand: 32 inputs of row g in each tile of 8 rows, in pieces of 16 bytes, and the
// scales of rows 2t and 2t + 1, whose sums it holds.
template <int element_bytes, int row_tiles>
struct OperandGroup {
  uint4 pieces[row_tiles][2 * element_bytes];
  float2 scales[row_tiles][2];
  uint32_t ones;  // In half precision, unknown to the compiler.

  __device__ __forceinline__ uint32_t word(int rows, int piece, int index) const {
    const uint4& words = pieces[rows][piece];
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
  }

  // A word filled with one of the lane's inputs.
  __device__ __forceinline__ uint32_t repeated(int rows, int input) const {
    const int byte = input * element_bytes;
    const uint32_t inputs = word(rows, byte / 16, byte / 4 % 4);
    if constexpr (element_bytes == 1) return __byte_perm(inputs, 0, 0x1111 * (byte % 4));
    // A multiplication does it without the integer unit, which limits the codebooks that need this.
    return as_word(
        __hmul2(input % 2 == 0 ? __low2half2(as_halves(inputs)) : __high2half2(as_halves(inputs)), as_halves(ones)));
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
    scales_ = job.group_scales + group * job.row_capacity + min(range.first_row + 2 * quad, range.last_row);
  }

  // After the last group this reads the next part of the workspace, to no effect.
  __device__ __forceinline__ OperandGroup<element_bytes, row_tiles> next() {
    OperandGroup<element_bytes, row_tiles> group;
    group.ones = ones_;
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
  uint32_t ones_ = held(0x3C003C00);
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
  if constexpr (Format::shape.rotated()) {
    // A mul1 weight is affine in the sum of its hash's bytes, and the other codebooks' is the sum of two halves.
    // Against repeated inputs, the tensor core takes that sum and the dot product at once.
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      uint32_t hashes[2][2][16];
      format.hashes(piece, hashes);
#pragma unroll
      for (int i = 0; i < 16; i += 2) {
#pragma unroll
        for (int rows = 0; rows < row_tiles; ++rows) {
          const uint32_t first = operand.repeated(rows, 16 * piece + i);
          const uint32_t second = operand.repeated(rows, 16 * piece + i + 1);
#pragma unroll
          for (int tile = 0; tile < 2; ++tile) {
            const auto& h = hashes[tile];
            if constexpr (element_bytes == 1) {
              mma_mixed_bytes(sums[tile][rows], {h[0][i], h[1][i], h[0][i + 1], h[1][i + 1]}, first, second);
            } else {
              mma_half(sums[tile][rows],
                       {summands_of(h[0][i]), summands_of(h[1][i]), summands_of(h[0][i + 1]), summands_of(h[1][i + 1])},
                       first, second);
            }
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * row_tiles && element_bytes == 1; ++i)
      totals.offsets[i / 2][i % 2] += scales[i / 2][i % 2].y;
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

// The same for mul1 and a lone row, with the same bits. On Hopper an 8-bit MMA holds up the instructions around it for
// longer than the four dot products that replace it here. Lane (g, t) keeps output 8t + g.
struct LoneTotals {
  float sum, offset;
  int pending[4];  // The last group's sums. Adding them during the next hides the shuffles.
  float pending_scale;

  __device__ __forceinline__ float settled_sum() const {
    // A lane adds what its partner has of one of two sums, and gives up the other.
    const auto trade = [](int low, int high, int distance) {
      const bool upper = (lane_index() & distance) != 0;
      return (upper ? high : low) + __shfl_xor_sync(whole_warp, upper ? low : high, distance);
    };
    const int own = trade(trade(pending[0], pending[2], 2), trade(pending[1], pending[3], 2), 1);
    return fmaf(static_cast<float>(own), pending_scale, sum);
  }
};

template <typename Format>
__device__ __forceinline__ void accumulate(const Format& format, const OperandGroup<1, 1>& operand,
                                           LoneTotals& totals) {
  totals = {.sum = totals.settled_sum(),
            .offset = totals.offset + operand.scales[0][0].y,
            .pending_scale = operand.scales[0][0].x};
#pragma unroll
  for (int piece = 0; piece < 2; ++piece) {
    uint32_t hashes[2][2][16];
    format.hashes(piece, hashes);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint32_t input = operand.repeated(0, 16 * piece + i);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        totals.pending[j] = dot_mixed_bytes(hashes[j / 2][j % 2][i], input, totals.pending[j]);
    }
  }
}

template <int row_tiles>
__device__ __forceinline__ const Totals<row_tiles>& in_tiles(const Totals<row_tiles>& totals) {
  return totals;
}

__device__ __forceinline__ Totals<1> in_tiles(const LoneTotals& lone) {
  Totals<1> totals = {.offsets = {{lone.offset}}};
  const float sum = lone.settled_sum();
#pragma unroll
  for (int j = 0; j < 4; ++j) totals.sums[j / 2][0][j % 2 * 2] = __shfl_sync(whole_warp, sum, j, 4);
  return totals;
}

}  // namespace pergola::cuda
