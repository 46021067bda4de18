#pragma once

#include "convert/grid.h"

namespace pergola::convert {

// The greatest piece of a product's result that one thread takes.
inline constexpr size_t piece_rows = 128;
inline constexpr size_t piece_columns = 256;

// sum += factor * left * right, for one such piece.
void multiply_piece(float factor, ConstView left, ConstView right, View sum);

}  // namespace pergola::convert
