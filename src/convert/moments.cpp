#include "convert/moments.h"

#include <algorithm>

#include "convert/vectors.h"

namespace pergola::convert {

Moments::Moments(Arithmetic& arithmetic, int width, Drift drift, int drift_width)
    : arithmetic_(&arithmetic),
      width_(width),
      drift_(drift),
      hessian_(zeros(arithmetic, padded(width), padded(width))) {
  if (drift == Drift::none) return;
  for (Grid& half : halves_) half = zeros(arithmetic, padded(width), padded(drift_width));
}

void Moments::add(ConstView inputs, ConstView drift) {
  arithmetic_->add_token_products(inputs, inputs, hessian_, Triangle::upper);
  if (drift_ != Drift::none) arithmetic_->add_token_products(inputs, drift, halves_[call_count_ % 2], Triangle::both);
  token_count_ += inputs.rows;
  ++call_count_;
}

void Moments::finish() {
  Arithmetic& arithmetic = *arithmetic_;
  std::vector<float> diagonal = to_host(arithmetic, hessian_.view().diagonal());
  const double mean = mean_of(diagonal);
  if (mean < 1e-20) {
    hessian_ = {};
    drift_ = Drift::none;
    return;
  }
  // The fewer the tokens, the less the correlations between inputs can be believed.
  const double doubt = 0.5 * width_ / static_cast<double>(token_count_);
  for (float& value : std::span(diagonal).first(width_)) value += static_cast<float>(doubt * value + 0.01 * mean);
  std::fill(diagonal.begin() + width_, diagonal.end(), static_cast<float>(1e-3 * mean));
  arithmetic.combine(hessian_.view().diagonal(), 0, Terms(1, to_device(arithmetic, diagonal)));
  arithmetic.mirror(hessian_);
  const auto unit = static_cast<float>(1 / mean);
  arithmetic.combine(hessian_, unit, Terms(0));
  if (drift_ == Drift::none) return;
  for (Grid& half : halves_) arithmetic.combine(half, unit, Terms(0));
  factor_ = damped_factor(arithmetic, [&] { return copy_of(arithmetic, hessian_); });
}

void Moments::correct(Arithmetic& arithmetic, View weights, size_t first_output) const {
  if (drift_ == Drift::none) return;
  std::array<Grid, 2> whitened;
  for (size_t half = 0; half < 2; ++half) {
    Grid& result = whitened[half] = zeros(arithmetic, weights.rows, weights.columns);
    if (drift_ == Drift::of_inputs) {
      arithmetic.multiply_add(1, halves_[half], weights, result, Triangle::both);
    } else {
      arithmetic.combine(result, 0, Terms(1, halves_[half].view().strip(first_output, result.columns)));
    }
    solve(arithmetic, factor_.view().transposed(), result);
  }
  // Least squares also fits the calibration's own noise. Only the share on which the halves agree is real.
  const double agreed = 4 * dot(arithmetic, whitened[0], whitened[1]);
  if (!(agreed > 0)) return;
  Grid& change = whitened[0];
  arithmetic.combine(change, 1, Terms(1, whitened[1]));
  const auto share = static_cast<float>(agreed / dot(arithmetic, change, change));
  solve(arithmetic, factor_, change);
  arithmetic.combine(weights, 1, Terms(share, change));
}

}  // namespace pergola::convert
