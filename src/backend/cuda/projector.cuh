#pragma once

#include <array>
#include <span>
#include <vector>

#include "backend/cuda/matrix/narrow.cuh"
#include "backend/cuda/workspace.h"

namespace pergola::cuda {

struct CudaProjection : Projection {
  std::vector<DeviceMatrix> matrices;
  bool routes = false;  // They are a router, and the shared expert's gate.
};

// A router that is small enough to be multiplied by the kernel of its norm.
struct InlineRouter {
  static constexpr int max_tiles = 8;
  const std::byte* weights = nullptr;
  const std::byte* gate = nullptr;
  float* sums = nullptr;  // [group][row][stride], with the gate's in the last group of outputs.
  int tile_count = 0;
  int stride = 0;
};

// The distinct inputs of a projection: each EXL3 matrix has its own, and the others share one where they can.
struct Operands {
  OperandView views[max_siblings];
  int count = 0;
  int view_of_matrix[max_siblings] = {};
  float* row_scales = nullptr;  // [view][row_capacity]. If set, the operands are wide.
  InlineRouter router;          // If it has sums, they take the place of operands.

  const OperandView& of_matrix(size_t index) const { return views[view_of_matrix[index]]; }
  const float* row_scales_of_matrix(size_t index) const {
    return row_scales + view_of_matrix[index] * views[0].row_capacity;
  }
};

using Products = std::array<ProductView, max_siblings>;

// Takes an operand with group scales from the front of `space`.
OperandView narrow_operand(const DeviceMatrix& matrix, int row_count, std::span<std::byte>& space);

// Chooses between the three matrix kernels, and lays their operands and products out in the workspace.
class Projector {
 public:
  Projector(const Workspace& workspace, bool eight_bit_prefill)
      : workspace_(workspace), eight_bit_prefill_(eight_bit_prefill) {}

  // To be told of every projection, before any step.
  void count_weights(const CudaProjection& projection);

  Operands operands(const CudaProjection& projection, int row_count, bool wide) const;

  // With `groups` (device memory), only those groups of the outputs are computed.
  Products multiply(const Queue& queue, const CudaProjection& projection, int row_count, bool wide,
                    std::span<const int32_t> groups = {}) const;

  // Takes operands for the fused kernel from the front of `space`, and their row scales from that of `scales`.
  Operands fused_operands(std::span<const DeviceMatrix> matrices, int row_count, bool in_halves,
                          std::span<std::byte>& space, std::span<std::byte>& scales) const;

 private:
  InlineRouter inline_router(const CudaProjection& projection) const;
  bool allows_bytes(const DeviceMatrix& matrix) const;
  OperandView wide_form(const DeviceMatrix& matrix, int row_count) const;

  Workspace workspace_;
  bool eight_bit_prefill_;
  int64_t coarse_lead_ = 0;  // The number of coarse weights, less that of the others.
};

}  // namespace pergola::cuda
