#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "convert/moments.h"
#include "formats/matrix.h"

namespace pergola::convert {

// A matrix with its own bytes, which stay in place when it moves.
struct OwnedMatrix {
  OwnedMatrix() = default;
  explicit OwnedMatrix(Matrix shape) : matrix(std::move(shape)), bytes(matrix.byte_count()) { matrix.bytes = bytes; }
  OwnedMatrix(OwnedMatrix&&) = default;
  OwnedMatrix& operator=(OwnedMatrix&&) = default;

  Matrix matrix;
  std::vector<std::byte> bytes;
};

struct MatrixJob {
  Matrix source;  // Its name seeds the signs.
  int half_bits = 0;
  const Moments* moments = nullptr;  // Null leaves it uncalibrated.
  // By output, in any unit: what an error in proportion to that output's weights costs. Empty if it is the same for
  // all.
  std::vector<float> importance;
  size_t slice_outputs = 32768;  // Only so many are in memory at once.
};

// EXL3 with the mul1 codebook. `advance` is told of the padded weights as they are finished.
OwnedMatrix quantize(Arithmetic& arithmetic, const MatrixJob& job, const std::function<void(size_t)>& advance = {});

// 16-bit weights with errors like those that `quantize` would make, at a small part of its cost.
OwnedMatrix imitate_quantization(Arithmetic& arithmetic, const MatrixJob& job);

// What `make` gives for each job. It may be called from several threads at once.
std::vector<OwnedMatrix> for_each_job(Arithmetic& arithmetic, std::span<const MatrixJob> jobs,
                                      const std::function<OwnedMatrix(Arithmetic&, const MatrixJob&)>& make);

// The shape of what `quantize` gives, without bytes.
Matrix quantized_shape(const Matrix& source, int half_bits);

// The mean square of each output's weights, and of each input's.
struct WeightEnergy {
  std::vector<float> by_output, by_input;
};
WeightEnergy weight_energy(Arithmetic& arithmetic, const Matrix& matrix);

}  // namespace pergola::convert
