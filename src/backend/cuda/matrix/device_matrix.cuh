#pragma once

#include <cuda_fp16.h>

#include "backend/cuda/matrix/packing.h"

namespace pergola::cuda {

inline constexpr int max_siblings = 4;

// A packed matrix, or the first of a stack of experts' matrices that follow each other in all three arrays.
struct DeviceMatrix {
  PackedShape shape;
  const std::byte* weights = nullptr;
  const __half* input_scales = nullptr;  // Null unless the shape is rotated.
  const __half* output_scales = nullptr;
  const float* peaks = nullptr;     // shape.peak_count(): each output's largest weight after rotation.
  const std::byte* grid = nullptr;  // grid_bytes(shape.type)
  size_t slot_bytes = 0;            // If set, a stack's weights lie so far apart, in an expert cache.

  size_t stack_stride() const { return slot_bytes > 0 ? slot_bytes : shape.weight_bytes(); }
};

}  // namespace pergola::cuda
