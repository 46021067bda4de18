#pragma once

#include <span>

#include "backend/cuda/matrix/wide.cuh"

// The matrix product for short prompts and for experts, whose few rows would not repay an expansion: weights are
// decoded into registers, and multiply a tile of rows from there.
namespace pergola::cuda {

// Up to fused_tile rows of one expert.
struct alignas(16) ExpertBatch {
  int expert, first_row, row_count;
};

struct FusedTask {
  DeviceMatrix matrix;
  OperandView operand;  // Swizzled and by words, with one scale per row, which is left to the reader.
  int row_count = 0;
  const ExpertBatch* batches = nullptr;  // Device memory. If set, the matrix is a stack. Batches may be empty.
  int batch_count = 0;
  ProductView* product = nullptr;  // Is given the description of the sums.
};

// Puts the sums in `space`, in half precision. Products too small to fill the card go through `scratch` in parts.
void multiply_fused(const Queue& queue, std::span<const FusedTask> tasks, std::span<std::byte> space,
                    std::span<std::byte> scratch);

}  // namespace pergola::cuda
