#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "convert/algebra.h"

namespace pergola::convert {

// What calibration learns of one input, which several matrices may read. All sizes are padded.
//
// Beside the Hessian it can hold the *drift*: how far the model that is quantized so far has strayed from the source.
// A matrix can undo the part of that which is linear in its input.
class Moments {
 public:
  enum class Drift : uint8_t {
    none,
    of_inputs,   // The source's input less ours.
    of_outputs,  // What the product lacks, for the residual to be the source's.
  };

  Moments(Arithmetic& arithmetic, int width, Drift drift = Drift::none, int drift_width = 0);

  // Both are [token][padded width]. Calls alternate between two halves of the drift, which check each other.
  void add(ConstView inputs, ConstView drift = {});
  // After the last `add`.
  void finish();

  // Damped, whole and positive definite; empty if the input was never seen, or always zero.
  const Grid& hessian() const { return hessian_; }

  // Moves `weights`, the columns from `first_output` on of an [input][output] matrix, towards those that undo the
  // drift.
  void correct(Arithmetic& arithmetic, View weights, size_t first_output) const;

 private:
  Arithmetic* arithmetic_;
  int width_;
  Drift drift_;
  size_t token_count_ = 0;
  size_t call_count_ = 0;
  Grid hessian_;
  Grid factor_;
  std::array<Grid, 2> halves_;  // inputs^T drift.
};

}  // namespace pergola::convert
