#pragma once

#include <type_traits>

#include "backend/cuda/matrix/device_matrix.cuh"
#include "backend/cuda/operand.cuh"
#include "backend/cuda/product.cuh"
#include "backend/cuda/queue.cuh"

// The matrix product for many rows, which runs at the speed of the tensor cores: the weights are expanded once into
// scratch memory, in the operand's form, and a plain product follows.
namespace pergola::cuda {

// `operand` is swizzled, with one scale per row, which is left to the reader. The sums are in half precision.
ProductView multiply_wide(const Queue& queue, const DeviceMatrix& matrix, const OperandView& operand, int row_count,
                          std::byte* scratch, std::byte* sums);

// Fills in DeviceMatrix::peaks, which must start as zeros.
void find_peaks(const Queue& queue, const DeviceMatrix& matrix, float* peaks);

// EXL3's weights are near 1 before their scales, and bytes are large, so their sums are divided by this to stay within
// half precision.
constexpr float sum_headroom(const OperandView& operand) {
  return operand.input_scales != nullptr || operand.form == OperandForm::bytes ? 16 : 1;
}

// The steps of multiply_wide ------------------------------------------------------------------------------------------

struct WideJob {
  const std::byte* rows;  // Both swizzled.
  const std::byte* weights;
  const float* peaks;  // If set, each output is also multiplied by its entry.
  __half* sums;
  int row_count, row_capacity;
  int output_capacity;  // Of `weights`: whole tiles of the widest kind.
  int stride;           // Of `sums`: whole groups.
  int line_count;
  float scale;
  bool bytes;
};

// Expanded weights lie in this order within each 32, which leaves a thread's sums eight in a row.
constexpr int expanded_place(int output) { return (output & 6) * 4 + (output >> 3) * 2 + (output & 1); }

void expand(const Queue& queue, const DeviceMatrix& matrix, const WideJob& job, std::byte* destination);
void multiply_expanded(const Queue& queue, const WideJob& job);
void multiply_expanded_by_warp_groups(const Queue& queue, const WideJob& job);

// Stores a thread's sums for one row and one run of 32 outputs: `sums` are four accumulator tiles, and `half` picks
// their upper or lower row.
template <typename Sum>
__device__ __forceinline__ void store_eight(const WideJob& job, int row, int output, const Sum* sums, int half) {
  if (row >= job.row_count || output >= job.stride) return;
  const int first = output + 8 * (lane_index() & 3);
  const auto four = [&](int i) {
    const auto sum = [&](int j) { return static_cast<float>(sums[8 * i + j / 2 * 4 + 2 * half + j % 2]); };
    float4 values = float4{sum(0), sum(1), sum(2), sum(3)} * job.scale;
    if (std::is_integral_v<Sum> && job.peaks != nullptr)
      values = values * reinterpret_cast<const float4*>(job.peaks + first)[i];
    return pack_halves(values);
  };
  const uint2 low = four(0);
  const uint2 high = four(1);
  *reinterpret_cast<uint4*>(job.sums + static_cast<size_t>(row) * job.stride + first) = {low.x, low.y, high.x, high.y};
}

// The (row tile, output tile) of a linear index, walking bands of row tiles so that both sides stay in the L2 cache.
__device__ __forceinline__ int2 banded_tile(int index, int row_tiles, int output_tiles, int band_height) {
  const int band = index / (band_height * output_tiles);
  const int within = index - band * band_height * output_tiles;
  const int height = min(band_height, row_tiles - band * band_height);
  return {band * band_height + within % height, within / height};
}

}  // namespace pergola::cuda
