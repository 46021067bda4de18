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

  // A wide product has the first of these. A norm's divisor is applied here, after the product, because the kernel
  // that prepared the operand saw only one group at a time.
  const float* row_scales = nullptr;
  const float* square_sums = nullptr;  // [row][max_hidden_groups], of the normed input's groups.
  int input_count = 0;
  float epsilon = 0;
};

// A lane's two of the square sums of a row's groups.
__device__ __forceinline__ float2 load_square_sums(const float* square_sums, int row, int width) {
  static_assert(max_hidden_groups == 64);
  const auto load = [&](int group) {
    return group * group_size < width ? __ldcg(square_sums + row * max_hidden_groups + group) : 0;
  };
  return {load(lane_index()), load(lane_index() + 32)};
}

// 1 / rms from those. Needs the whole warp.
__device__ __forceinline__ float inverse_rms(float2 square_sums, int width, float epsilon) {
  return rsqrtf(__fdividef(warp_sum(square_sums.x + square_sums.y), static_cast<float>(width)) + epsilon);
}

__device__ __forceinline__ float inverse_rms(const float* square_sums, int row, int width, float epsilon) {
  return inverse_rms(load_square_sums(square_sums, row, width), width, epsilon);
}

// A row of a product on its way into registers, with its first `batch` parts.
template <int batch>
struct FetchedRow {
  float4 parts[batch];
  float2 scale;
  int row;
};

// The batch of a wide product, which is known to be in half precision and to have row_scales.
inline constexpr int wide_batch = 0;

template <>
struct FetchedRow<wide_batch> {
  uint2 words;
  float scale;
};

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

  __device__ __forceinline__ float4 read(int row) const {
    return view_.half_precision ? finish(fetch<wide_batch>(row)) : finish(fetch<5>(row));
  }

  // Starts loads and waits for none. A trip to the L2 cache takes as long as all the arithmetic here, so a kernel
  // should fetch everything before it finishes anything.
  template <int batch>
  __device__ __forceinline__ FetchedRow<batch> fetch(int row) const {
    if constexpr (batch == wide_batch) {
      return {load_halves(row), view_.row_scales[row]};
    } else {
      FetchedRow<batch> fetched = {{}, load_scale(row), row};
      load_parts(row, 0, fetched.parts);
      return fetched;
    }
  }

  template <int batch>
  __device__ __forceinline__ float4 finish(const FetchedRow<batch>& fetched) const {
    if constexpr (batch == wide_batch) {
      // The last tile of a matrix has zeros for its missing outputs, but the rest of its group has anything.
      const bool inside = column_ < view_.output_count;
      if (view_.output_scales == nullptr) return unpack_halves(inside ? fetched.words : uint2{}) * fetched.scale;
      return hadamard_of_halves(fetched.words) * unpack_halves(scales_) * (inside ? fetched.scale : 0);
    } else {
      return finish(add_parts(fetched), finish_scale(fetched.scale));
    }
  }

  // For a product in half precision, with the next function.
  __device__ __forceinline__ float4 gather(int row) const { return unpack_halves(load_halves(row)); }

  __device__ __forceinline__ float4 finish(float4 sums, float scale) const {
    if (view_.output_scales != nullptr) sums = hadamard(sums) * unpack_halves(scales_);
    const int left = view_.output_count - column_;
    return {left > 0 ? sums.x * scale : 0, left > 1 ? sums.y * scale : 0, left > 2 ? sums.z * scale : 0,
            left > 3 ? sums.w * scale : 0};
  }

 private:
  __device__ __forceinline__ uint2 load_halves(int row) const {
    return __ldcg(reinterpret_cast<const uint2*>(static_cast<const __half*>(view_.sums) + offset(row)));
  }

  __device__ __forceinline__ size_t offset(int row) const { return static_cast<size_t>(row) * view_.stride + column_; }

  __device__ __forceinline__ float2 load_scale(int row) const {
    if (view_.square_sums != nullptr) return load_square_sums(view_.square_sums, row, view_.input_count);
    return {1, 0};
  }

  __device__ __forceinline__ float finish_scale(float2 loaded) const {
    return view_.square_sums != nullptr ? inverse_rms(loaded, view_.input_count, view_.epsilon) : loaded.x;
  }

  template <int batch>
  __device__ __forceinline__ void load_parts(int row, int first, float4 (&parts)[batch]) const {
    const float* source = static_cast<const float*>(view_.sums) + offset(row);
    asm volatile("" : "+l"(source));  // Or each part's address would be held in registers through a rehearsal.
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int part = first + i;
      parts[i] = part < view_.part_count ? __ldcg(reinterpret_cast<const float4*>(source + part * view_.part_stride))
                                         : float4{};
    }
  }

  template <int batch>
  __device__ __forceinline__ float4 add_parts(const FetchedRow<batch>& fetched) const {
    float4 total = {};
#pragma unroll
    for (const float4 part : fetched.parts) total = total + part;
#pragma unroll 1
    for (int next = batch; next < view_.part_count; next += batch) {
      float4 parts[batch];
      load_parts(fetched.row, next, parts);
#pragma unroll
      for (const float4 part : parts) total = total + part;
    }
    return total;
  }

  const ProductView& view_;
  int column_;
  uint2 scales_ = {};
};

}  // namespace pergola::cuda
