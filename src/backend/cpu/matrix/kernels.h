#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/matrix.h"

// Matrix products are integer dot products. Weights lie in *panels*: the rows of as many outputs as a vector has
// 32-bit lanes, interleaved word by word. A vector then holds a few neighbouring inputs of each of those outputs, the
// activations are broadcast, and no sum ever crosses lanes. So a result's bits do not depend on how rows are tiled.
namespace pergola::cpu {

// Kernels work on whole strips of outputs: two panels at the widest vector.
inline constexpr int strip_outputs = 32;

// Unquantized weights are held in 16-bit fixed point, which multiplies twice as fast as fp32 and rounds less than
// half precision does. A block is the 16-bit codes and then a bfloat16 scale.
inline constexpr BlockGeometry fixed_point_block = {64, 130};

// Scratch memory that one call of `multiply` may use.
inline constexpr size_t staging_bytes = size_t{256} << 10;

struct PackedMatrix;

struct MatrixTask {
  const PackedMatrix* matrix = nullptr;
  const std::byte* operand = nullptr;  // `row_count` prepared rows.
  int row_count = 0;
  int first_output = 0;  // Both in whole units of PackedMatrix::output_unit.
  int output_count = 0;
  float* products = nullptr;  // The first row's output 0.
  size_t product_stride = 0;
};

struct MatrixKernel {
  // Quantizes one row of activations. Matrices with the same `prepare` and no input scales can share the result.
  void (*prepare)(const PackedMatrix& matrix, const float* values, std::byte* operand) = nullptr;
  void (*multiply)(const MatrixTask& task, std::byte* staging) = nullptr;
  BlockGeometry operand_block = {};
};

struct PackedMatrix {
  MatrixKernel kernel;
  int outputs = 0;
  int inputs = 0;
  int padded_outputs = 0;  // What kernels write.
  int padded_inputs = 0;
  int output_unit = 0;
  size_t output_bytes = 0;  // Of weights, for each output.
  const std::byte* weights = nullptr;
  const float* input_scales = nullptr;  // EXL3 alone.
  const float* output_scales = nullptr;
  CodebookHash hash = {};

  size_t operand_bytes() const {
    return static_cast<size_t>(padded_inputs / kernel.operand_block.weights) * kernel.operand_block.bytes;
  }
};

// The most that any kernel's prepared row takes.
constexpr size_t max_operand_bytes(size_t inputs) { return (inputs + hadamard_width) * 136 / 64; }

// These are for the best instruction set that this processor has.
int panel_lanes();
MatrixKernel kernel_for(const Matrix& matrix);
// Rounds `block_count` blocks of f32, f16 or bf16 weights to fixed point.
void round_to_fixed_point(TensorType type, const std::byte* weights, int block_count, std::byte* blocks);

}  // namespace pergola::cpu
