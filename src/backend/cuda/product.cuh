#pragma once

#include "backend/cuda/primitives.cuh"
#include "backend/cuda/row_layout.h"

namespace pergola::cuda {

// One matrix's product as the matrix kernels leave it: partial sums, before the row's scale and EXL3's rotation.
struct ProductView {
  const void* sums = nullptr;  // [part][row][stride] in fp32, or one part in half precision.
  int stride = 0;              // The outputs, rounded up to whole groups.
  int part_count = 1;
  int part_stride = 0;
  bool half_precision = false;
  int output_count = 0;
  const __half* output_scales = nullptr;  // Null unless the outputs are rotated.

  // At most one of these scales each row. A norm's divisor is applied here, after the product, because the kernel
  // that prepared the operand saw only one group at a time.
  const float* row_scales = nullptr;
  const float* square_sums = nullptr;  // [row][max_hidden_groups], of the normed input's groups.
  int input_count = 0;
  float epsilon = 0;
};

// 1 / rms from the square sums of a row's groups. Needs the whole warp.
__device__ __forceinline__ float inverse_rms(const float* square_sums, int row, int width, float epsilon) {
  float sum = 0;
#pragma unroll
  for (int group = lane_index(); group < max_hidden_groups; group += 32) {
    if (group * group_size < width) sum += square_sums[row * max_hidden_groups + group];
  }
  return rsqrtf(warp_sum(sum) / static_cast<float>(width) + epsilon);
}

// A whole warp's reader of one group of outputs, of which lane i gets 4i to 4i + 3. Outputs past the end read as zero.
// Construct it before await_inputs, so that its constants are on their way. `view` must be a __grid_constant__.
class ProductReader {
 public:
  __device__ __forceinline__ ProductReader(const ProductView& view, int group, int scale_offset = 0)
      : view_(view), column_(group * group_size + lane_index() * 4) {
    if (view.output_scales != nullptr) {
      scales_ = __ldg(reinterpret_cast<const uint2*>(view.output_scales + scale_offset + column_));
    }
  }

  __device__ __forceinline__ float4 read(int row) const { return finish(gather(row), row_scale(row)); }

  // The three steps of `read`, for callers that want several loads in flight.
  __device__ __forceinline__ float4 gather(int row) const {
    const size_t offset = static_cast<size_t>(row) * view_.stride + column_;
    if (view_.half_precision) {
      return unpack_halves(*reinterpret_cast<const uint2*>(static_cast<const __half*>(view_.sums) + offset));
    }
    const float* source = static_cast<const float*>(view_.sums) + offset;
    float4 total = {};
    // Loads go out in batches, since each batch costs a trip to the L2 cache.
    constexpr int batch = 5;
    for (int first = 0; first < view_.part_count; first += batch) {
      float4 parts[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        parts[i] = first + i < view_.part_count
                       ? *reinterpret_cast<const float4*>(source + static_cast<size_t>(first + i) * view_.part_stride)
                       : float4{};
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) total = total + parts[i];
    }
    return total;
  }

  // The same for all the products of one projection, unless `row_scales` is set.
  __device__ __forceinline__ float row_scale(int row) const {
    if (view_.square_sums != nullptr) return inverse_rms(view_.square_sums, row, view_.input_count, view_.epsilon);
    return view_.row_scales != nullptr ? view_.row_scales[row] : 1.0F;
  }

  __device__ __forceinline__ float4 finish(float4 sums, float scale) const {
    if (view_.output_scales != nullptr) sums = hadamard(sums) * unpack_halves(scales_);
    const int left = view_.output_count - column_;
    return {left > 0 ? sums.x * scale : 0, left > 1 ? sums.y * scale : 0, left > 2 ? sums.z * scale : 0,
            left > 3 ? sums.w * scale : 0};
  }

 private:
  const ProductView& view_;
  int column_;
  uint2 scales_ = {};
};

}  // namespace pergola::cuda
