#pragma once

#include <span>
#include <vector>

#include "convert/arithmetic.h"
#include "formats/matrix.h"

// What is built from an Arithmetic's calls, in the same way on every device.
namespace pergola::convert {

// To whole runs of EXL3's rotation.
size_t padded(size_t size);

Grid zeros(Arithmetic& arithmetic, size_t rows, size_t columns);
// With zeros after each row, if `columns` is more than the source has.
Grid copy_of(Arithmetic& arithmetic, ConstView source, size_t columns = 0);

// Between the host and the device, by rows.
Grid to_device(Arithmetic& arithmetic, std::span<const float> values, size_t rows = 1);
std::vector<float> to_host(Arithmetic& arithmetic, ConstView source);

// Fills [output][input] with an unquantized matrix's weights, from `first_output` on.
void load_weights(Arithmetic& arithmetic, const Matrix& matrix, size_t first_output, View target);

// values *= first * second, as Terms takes them.
void multiply(Arithmetic& arithmetic, View values, ConstView first, ConstView second = {});

// Sums that stay on the device until they are read.
class Sums {
 public:
  Sums(Arithmetic& arithmetic, size_t count) : count_(count), memory_(arithmetic.allocate(count * sizeof(double))) {}

  // The terms of each row, to the sums from `first` on.
  void add(Arithmetic& arithmetic, const Terms& terms, size_t first = 0);
  std::vector<double> read(Arithmetic& arithmetic) const;
  std::vector<float> read_floats(Arithmetic& arithmetic) const;

 private:
  size_t count_;
  Memory memory_;
};

std::vector<double> row_sums(Arithmetic& arithmetic, const Terms& terms);
// The sum of first * second.
double dot(Arithmetic& arithmetic, ConstView first, ConstView second);

// Adds `share` of the diagonal's mean to it.
void damp(Arithmetic& arithmetic, View square, double share);

// Replaces the upper triangle of a symmetric matrix with U, where the matrix is U^T U, and makes the lower one
// meaningless. False if the matrix is not positive definite.
bool factorize(Arithmetic& arithmetic, View square);

// That U of the matrix which `make` gives, with as much added to its diagonal as rounding errors make necessary.
Grid damped_factor(Arithmetic& arithmetic, const std::function<Grid()>& make);

// values = triangle^-1 * values, for such a U or its transposed view.
void solve(Arithmetic& arithmetic, ConstView triangle, View values);

}  // namespace pergola::convert
