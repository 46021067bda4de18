#pragma once

#include <algorithm>
#include <cstddef>

#include "core/numeric.h"
#include "core/thread_pool.h"

namespace pergola::cpu {

// Rows of floats at a fixed distance.
struct Rows {
  float* data = nullptr;
  size_t stride = 0;

  float* operator[](size_t row) const { return data + row * stride; }
  Rows from(size_t row, size_t column = 0) const { return {(*this)[row] + column, stride}; }
};

// Calls body(row) for rows of `width` values, in batches that are worth handing to another thread.
template <typename Body>
void for_each_row(ThreadPool& pool, size_t row_count, size_t width, const Body& body) {
  constexpr size_t batch_values = 8192;
  const size_t batch_rows = divide_up(batch_values, width);
  pool.for_each(divide_up(row_count, batch_rows), [&](size_t batch, int) {
    for (size_t row = batch * batch_rows; row < std::min(row_count, (batch + 1) * batch_rows); ++row) body(row);
  });
}

// Arithmetic on one row. Counts are multiples of row_multiple.
inline constexpr int row_multiple = 16;
void add_scaled(float factor, const float* values, int count, float* sums);
void normalize_row(const float* values, const float* weight, int count, float epsilon, float* result);
// result = silu(gate) * up.
void activate_row(const float* gate, const float* up, int count, float* result);

}  // namespace pergola::cpu
