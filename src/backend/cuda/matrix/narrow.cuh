#pragma once

#include <span>

#include "backend/cuda/matrix/device_matrix.cuh"
#include "backend/cuda/operand.cuh"
#include "backend/cuda/product.cuh"
#include "backend/cuda/queue.cuh"

// The matrix kernel for few rows, which runs at the speed at which weights stream from memory.
namespace pergola::cuda {

struct NarrowTask {
  DeviceMatrix matrix;
  OperandView operand;
  int row_count = 0;

  // Device memory. If set, the matrix is a stack, and this has each row's expert.
  const int32_t* experts = nullptr;
  bool experts_settled = false;  // They were written before this kernel could start.
  int experts_per_row = 0;       // How many a token uses, which sets each one's share of the card.

  // Device memory. If set, only these groups of outputs are computed, side by side.
  const int32_t* groups = nullptr;
  int group_count = 0;
};

// Queues the tasks as one launch, and describes their sums, which it puts in `sums`. How a sum is split depends on the
// matrices and the card alone, never on the rows.
void multiply_narrow(const Queue& queue, std::span<const NarrowTask> tasks, std::span<std::byte> sums,
                     std::span<ProductView> products);

}  // namespace pergola::cuda
