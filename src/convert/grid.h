#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace pergola::convert {

// A rectangle of floats inside a larger one, or its transpose.
template <typename Value>
struct GridView {
  Value* data = nullptr;
  size_t rows = 0;
  size_t columns = 0;
  size_t row_step = 0;
  size_t column_step = 1;

  Value& at(size_t row, size_t column) const { return data[row * row_step + column * column_step]; }
  GridView part(size_t row, size_t row_count, size_t column, size_t column_count) const {
    return {data + row * row_step + column * column_step, row_count, column_count, row_step, column_step};
  }
  GridView band(size_t row, size_t row_count) const { return part(row, row_count, 0, columns); }
  GridView transposed() const { return {data, columns, rows, column_step, row_step}; }
  operator GridView<const float>() const { return {data, rows, columns, row_step, column_step}; }
};

using View = GridView<float>;
using ConstView = GridView<const float>;

// Floats by rows, zero at first.
struct Grid {
  Grid() = default;
  Grid(size_t row_count, size_t column_count) : rows(row_count), columns(column_count), values(rows * columns) {}

  bool empty() const { return values.empty(); }
  float* operator[](size_t row) { return values.data() + row * columns; }
  const float* operator[](size_t row) const { return values.data() + row * columns; }
  std::span<float> span(size_t row, size_t count = 1) { return {(*this)[row], count * columns}; }
  std::span<const float> span(size_t row, size_t count = 1) const { return {(*this)[row], count * columns}; }
  View view() { return {values.data(), rows, columns, columns}; }
  ConstView view() const { return {values.data(), rows, columns, columns}; }

  size_t rows = 0;
  size_t columns = 0;
  std::vector<float> values;
};

// target += factor * source.
void add_scaled(float factor, const float* source, size_t count, float* target);
void scale(float factor, std::span<float> values);
double dot(std::span<const float> first, std::span<const float> second);

double mean_diagonal(const Grid& square);
// Copies the upper triangle to the lower.
void mirror(Grid& square);

// Multiplies by EXL3's Hadamard matrix from both sides, which is its own inverse.
void rotate(Grid& grid);

}  // namespace pergola::convert
