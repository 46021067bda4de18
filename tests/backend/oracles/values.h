#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "formats/matrix.h"

// Seeded inputs, and the double-precision arithmetic that oracles share. Batches are flat: [row][column].
namespace pergola::testing {

// Normally distributed.
std::vector<float> random_values(size_t count, uint64_t seed, float deviation = 1, float mean = 0);

// A matrix that owns its bytes. Copies share them.
struct OwnedMatrix : Matrix {
  std::shared_ptr<const std::vector<std::byte>> storage;
};

struct WeightFormat {
  TensorType type = TensorType::f16;
  int half_bits = 0;
  Codebook codebook = Codebook::mul1;
};

// Its products are about as large as its inputs.
OwnedMatrix random_matrix(WeightFormat format, int outputs, int inputs, uint64_t seed);
// In f32, from [outputs][inputs].
OwnedMatrix matrix_of(std::span<const float> weights, int outputs, int inputs);
// In f16: output i is input `first` + i, or 0 past the last input. As a `next` projection it reads an operand out.
OwnedMatrix identity_matrix(int outputs, int inputs, int first = 0);

std::vector<double> widen(std::span<const float> values);
// N(row, weight) of each row.
std::vector<double> normalized(std::span<const double> rows, std::span<const float> weight, double epsilon);
// `matrix` times each row.
std::vector<double> multiplied(const Matrix& matrix, std::span<const double> rows);

// down(silu(gate x) * up x) for each row x.
std::vector<double> fed_forward(const Matrix& gate, const Matrix& up, const Matrix& down, std::span<const double> rows);

// The values over and over, up to `count` of them: many rows for the price of a few in the oracle.
std::vector<float> repeated(std::span<const float> values, size_t count);
std::vector<double> repeated(std::span<const double> values, size_t count);

// The RMS of the difference over that of `expected`. Infinite if the sizes differ or a value is not finite.
double relative_error(std::span<const float> actual, std::span<const double> expected);
// The same for the worst of the rows.
double worst_row_error(std::span<const float> actual, std::span<const double> expected, size_t width);

}  // namespace pergola::testing
