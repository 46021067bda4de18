#include "convert/moments.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/numeric.h"
#include "formats/tensor_type.h"

namespace pergola::convert {

size_t padded(size_t size) { return round_up<size_t>(size, hadamard_width); }

Grid damped_factor(Arithmetic& arithmetic, const Grid& square) {
  for (const double damping : {0.0, 1e-3, 1e-2, 1e-1, 1.0}) {
    Grid factor = square;
    const auto added = static_cast<float>(damping * mean_diagonal(square));
    for (size_t index = 0; index < factor.rows; ++index) factor[index][index] += added;
    if (arithmetic.factorize(factor.view())) return factor;
  }
  fail("the model's activations or weights are too large to calibrate on");
}

Moments::Moments(Arithmetic& arithmetic, int width, Drift drift, int drift_width)
    : arithmetic_(&arithmetic), width_(width), drift_(drift), hessian_(padded(width), padded(width)) {
  if (drift != Drift::none) halves_.fill(Grid(padded(width), padded(drift_width)));
}

void Moments::add(const Grid& inputs, const Grid& drift) {
  const ConstView transposed = inputs.view().transposed();
  arithmetic_->multiply_add(1, transposed, inputs.view(), hessian_.view(), Triangle::upper);
  if (drift_ != Drift::none) {
    arithmetic_->multiply_add(1, transposed, drift.view(), halves_[call_count_ % 2].view(), Triangle::both);
  }
  token_count_ += inputs.rows;
  ++call_count_;
}

void Moments::finish() {
  const double mean = mean_diagonal(hessian_);
  if (mean < 1e-20) {
    hessian_ = {};
    drift_ = Drift::none;
    return;
  }
  // The fewer the tokens, the less the correlations between inputs can be believed.
  const double doubt = 0.5 * width_ / static_cast<double>(token_count_);
  for (int index = 0; index < width_; ++index) {
    hessian_[index][index] += static_cast<float>(doubt * hessian_[index][index] + 0.01 * mean);
  }
  for (size_t index = width_; index < hessian_.rows; ++index) hessian_[index][index] = static_cast<float>(1e-3 * mean);
  mirror(hessian_);
  const auto unit = static_cast<float>(1 / mean);
  scale(unit, hessian_.values);
  for (Grid& half : halves_) scale(unit, half.values);
  if (drift_ != Drift::none) factor_ = damped_factor(*arithmetic_, hessian_);
}

void Moments::correct(Grid& weights, size_t first_output) const {
  if (drift_ == Drift::none) return;
  std::array<Grid, 2> whitened;
  for (size_t half = 0; half < 2; ++half) {
    Grid& result = whitened[half] = Grid(weights.rows, weights.columns);
    if (drift_ == Drift::of_inputs) {
      arithmetic_->multiply_add(1, halves_[half].view(), weights.view(), result.view(), Triangle::both);
    } else {
      for (size_t row = 0; row < result.rows; ++row) {
        std::copy_n(halves_[half][row] + first_output, result.columns, result[row]);
      }
    }
    arithmetic_->solve(factor_.view().transposed(), result.view());
  }
  // Least squares also fits the calibration's own noise. Only the share on which the halves agree is real.
  const double agreed = 4 * dot(whitened[0].values, whitened[1].values);
  if (!(agreed > 0)) return;
  Grid& change = whitened[0];
  add_scaled(1, whitened[1].values.data(), change.values.size(), change.values.data());
  const auto share = static_cast<float>(agreed / dot(change.values, change.values));
  arithmetic_->solve(factor_.view(), change.view());
  add_scaled(share, change.values.data(), change.values.size(), weights.values.data());
}

}  // namespace pergola::convert
