#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/cpu/matrix/kernels.h"
#include "backend/cpu/rows.h"
#include "core/thread_pool.h"

namespace pergola::cpu {

struct Product {
  const PackedMatrix* matrix = nullptr;
  const float* inputs = nullptr;
  size_t input_stride = 0;
  int row_count = 0;
  const int32_t* input_rows = nullptr;  // Which rows of `inputs`, if not the first ones.
  Rows outputs;                         // With room for the matrix's padded outputs.
  std::span<const int32_t> groups;      // If not empty, only these runs of 128 outputs.
};

// Spreads matrix products over the threads.
class Multiplier {
 public:
  // `operands` holds the quantized inputs of one call.
  Multiplier(ThreadPool& pool, std::span<std::byte> operands);

  void multiply(std::span<const Product> products);

 private:
  struct Preparation {
    const PackedMatrix* matrix;
    const float* values;
    std::byte* operand;
  };
  struct alignas(64) Staging {
    std::byte bytes[staging_bytes];  // NOLINT(modernize-avoid-c-arrays)
  };

  const std::byte* plan_preparations(const Product& product);
  void split_rows(const MatrixTask& task, size_t part_count);
  void plan_tasks(MatrixTask task, size_t& remaining_work);

  ThreadPool& pool_;
  std::span<std::byte> operands_;
  size_t operand_bytes_used_ = 0;
  std::vector<Preparation> preparations_;
  std::vector<MatrixTask> wholes_;
  std::vector<MatrixTask> tasks_;
  std::vector<Staging> stagings_;  // By thread.
};

}  // namespace pergola::cpu
