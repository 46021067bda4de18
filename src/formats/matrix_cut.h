#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "formats/matrix.h"

// Parts of a matrix, with the file's own bits.
namespace pergola {

struct Interval {
  int first = 0;
  int count = 0;

  bool operator==(const Interval&) const = default;
};

enum class MatrixSide : uint8_t { outputs, inputs };

// Some of a matrix's outputs or inputs, joined in this order.
struct MatrixCut {
  MatrixSide side = MatrixSide::outputs;
  std::vector<Interval> intervals;
};

// How many outputs or inputs the matrix's format stores or rotates together.
int cut_alignment(const Matrix& matrix, MatrixSide side);
bool can_cut(const Matrix& matrix, const MatrixCut& cut);

// The part's type, sizes and scales, without bytes. Throws an Error if the cut goes through a block.
Matrix cut_shape(const Matrix& matrix, const MatrixCut& cut);
std::vector<std::byte> cut_bytes(const Matrix& matrix, const MatrixCut& cut);

std::vector<float> cut_values(std::span<const float> values, std::span<const Interval> intervals);

}  // namespace pergola
