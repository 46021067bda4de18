#pragma once

#include "backend/cuda/primitives.cuh"
#include "backend/cuda/row_layout.h"

namespace pergola::cuda {

// Where a matrix wants its input.
struct OperandView {
  std::byte* values = nullptr;
  // [group][row_capacity]: what a group's dot products are multiplied by, and for bytes what is then added to them.
  float2* group_scales = nullptr;
  const __half* input_scales = nullptr;  // Null unless the inputs are rotated.
  int row_capacity = 0;
  int group_count = 0;  // The inputs, rounded up to whole groups.
  OperandForm form = OperandForm::halves;
  bool by_words = false;  // For the fused kernel: see interleaved_word.

  // The largest scaled value. For half precision it is far from both ends of the range, in products too.
  constexpr float peak() const { return form == OperandForm::bytes ? 127 : 16; }
};

// Four values in [-127, 127], rounded to signed bytes.
__device__ __forceinline__ uint32_t pack_bytes(float4 a) {
  // Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
  const auto bits = [](float value) { return __float_as_uint(value + 12582912.0F); };
  return __byte_perm(__byte_perm(bits(a.x), bits(a.y), 0x40), __byte_perm(bits(a.z), bits(a.w), 0x40), 0x5410);
}

// Stores a lane's four values of a group, divided by `scale`, and returns them if they became bytes.
template <auto offset>
__device__ __forceinline__ uint32_t store_operand(const OperandView& view, int row, int group, float4 values,
                                                  float scale, bool live = true) {
  values = values * (scale > 1e-30F ? __fdividef(1, scale) : 0);
  const int first = lane_index() * 4;
  if (view.form == OperandForm::bytes) {
    const uint32_t bytes = pack_bytes(values);
    store_if(live, view.values + offset(row, group, interleaved_byte(first, 1), 1, view.row_capacity), bytes);
    return bytes;
  }
  store_if(live, view.values + offset(row, group, interleaved_byte(first * 2, 2), 2, view.row_capacity),
           pack_halves(values));
  return 0;
}

// A whole warp's writer of one group of inputs, of which lane i gives 4i to 4i + 3. Every group must be written, with
// zeros past the last input. Construct it before await_inputs. `view` must be a __grid_constant__.
class OperandWriter {
 public:
  __device__ __forceinline__ OperandWriter(const OperandView& view, int group, int scale_offset = 0)
      : view_(view), group_(group), column_(group * group_size + lane_index() * 4) {
    if (view.input_scales != nullptr) {
      scales_ = __ldg(reinterpret_cast<const uint2*>(view.input_scales + scale_offset + column_));
    }
  }

  __device__ __forceinline__ void write(int row, float4 values, bool live = true) const {
    if (view_.form == OperandForm::plain) {
      const size_t offset = static_cast<size_t>(row) * view_.group_count * group_size + column_;
      store_if(live, view_.values + offset * sizeof(__half), pack_halves(values));
      return;
    }
    values = rotate(values);
    const float scale = warp_magnitude(magnitude(values)) * (1 / view_.peak());
    const uint32_t bytes = store_operand<fragment_offset>(view_, row, group_, values, scale, live);
    const int sum = __reduce_add_sync(whole_warp, __dp4a(static_cast<int>(bytes), 0x01010101, 0));
    const float factor = view_.form == OperandForm::bytes ? scale * mul1_slope : scale;
    store_if(live && lane_index() == 0, view_.group_scales + group_ * view_.row_capacity + row,
             uint2{__float_as_uint(factor), __float_as_uint(scale * mul1_offset * sum)});
  }

  // The first step of `write`, for a caller that scales whole rows.
  __device__ __forceinline__ float4 rotate(float4 values) const {
    return view_.input_scales != nullptr ? hadamard(values * unpack_halves(scales_)) : values;
  }

 private:
  const OperandView& view_;
  int group_;
  int column_;
  uint2 scales_ = {};
};

}  // namespace pergola::cuda
