#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "convert/grid.h"

namespace pergola::convert {

enum class Triangle : uint8_t { both, upper };

// All of a conversion's heavy arithmetic outside the model itself, in true fp32. Results depend on the arguments and
// the kind of device alone, never on the number of threads or on timing.
//
// Only a product's `left` and a solve's `triangle` may be transposed views. Results have a multiple of 16 rows and of
// 64 columns.
class Arithmetic {
 public:
  virtual ~Arithmetic() = default;

  // sum += factor * left * right. With Triangle::upper, what lies below the diagonal becomes meaningless.
  virtual void multiply_add(float factor, ConstView left, ConstView right, View sum, Triangle wanted) = 0;

  // Replaces the upper triangle of a symmetric matrix with U, where the matrix is U^T U, and makes the lower one
  // meaningless. False if the matrix is not positive definite.
  virtual bool factorize(View square) = 0;

  // values = triangle^-1 * values, for such a U or its transposed view.
  virtual void solve(ConstView triangle, View values) = 0;

  // Finds the mul1 tiles that are nearest to a band of 16 rows, and replaces the band with their values.
  virtual void encode(int half_bits, View band, std::span<std::byte> tiles) = 0;
};

// 0 threads means one for each physical core.
std::unique_ptr<Arithmetic> make_cpu_arithmetic(int thread_count);

}  // namespace pergola::convert
