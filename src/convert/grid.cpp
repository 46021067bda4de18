#include "convert/grid.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "formats/trellis.h"

namespace pergola::convert {

void add_scaled(float factor, const float* source, size_t count, float* target) {
  for (size_t index = 0; index < count; ++index) target[index] += factor * source[index];
}

void scale(float factor, std::span<float> values) {
  for (float& value : values) value *= factor;
}

double dot(std::span<const float> first, std::span<const float> second) {
  return std::transform_reduce(first.begin(), first.end(), second.begin(), 0.0, std::plus(), std::multiplies<double>());
}

double mean_diagonal(const Grid& square) {
  double sum = 0;
  for (size_t index = 0; index < square.rows; ++index) sum += square[index][index];
  return sum / static_cast<double>(square.rows);
}

void mirror(Grid& square) {
  constexpr size_t run = 16;  // A cache line of each row that is read.
  for (size_t first = 0; first < square.rows; first += run) {
    const size_t end = std::min(first + run, square.rows);
    for (size_t column = 0; column < end; ++column) {
      for (size_t row = std::max(first, column + 1); row < end; ++row) square[row][column] = square[column][row];
    }
  }
}

void rotate(Grid& grid) {
  for (size_t first = 0; first < grid.rows; first += hadamard_width) {
    for (size_t distance = 1; distance < hadamard_width; distance *= 2) {
      for (size_t row = first; row < first + hadamard_width; ++row) {
        if ((row & distance) != 0) continue;
        float* upper = grid[row];
        float* lower = grid[row + distance];
        for (size_t column = 0; column < grid.columns; ++column) {
          const float sum = upper[column] + lower[column];
          lower[column] = upper[column] - lower[column];
          upper[column] = sum;
        }
      }
    }
    scale(1 / std::sqrt(float{hadamard_width}), grid.span(first, hadamard_width));
    hadamard_transform(grid.span(first, hadamard_width));
  }
}

}  // namespace pergola::convert
