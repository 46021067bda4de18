#pragma once

#include <array>
#include <span>
#include <vector>

#include "backend/cuda/matrix/narrow.cuh"
#include "backend/cuda/workspace.h"

namespace pergola::cuda {

struct CudaProjection : Projection {
  std::vector<DeviceMatrix> matrices;
};

// The distinct inputs of a projection: each EXL3 matrix has its own, and the others share one.
struct Operands {
  OperandView views[max_siblings];
  int count = 0;
  int view_of_matrix[max_siblings] = {};
  float* row_scales = nullptr;  // [view][row_capacity]. If set, the operands are for the wide kernel.
};

using Products = std::array<ProductView, max_siblings>;

// Takes an operand with group scales from the front of `space`.
OperandView narrow_operand(const DeviceMatrix& matrix, int row_count, std::span<std::byte>& space);

// Chooses between the two matrix kernels, and lays their operands and products out in the workspace.
class Projector {
 public:
  Projector(const Workspace& workspace, bool eight_bit_prefill)
      : workspace_(workspace), eight_bit_prefill_(eight_bit_prefill) {}

  Operands operands(const CudaProjection& projection, int row_count) const;

  // With `groups` (device memory), only those groups of the outputs are computed.
  Products multiply(const Queue& queue, const CudaProjection& projection, int row_count,
                    std::span<const int32_t> groups = {}) const;

 private:
  OperandView wide_operand(const DeviceMatrix& matrix, int row_count, std::span<std::byte>& space) const;

  Workspace workspace_;
  bool eight_bit_prefill_;
};

}  // namespace pergola::cuda
