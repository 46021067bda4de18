#include "convert/quantizer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <optional>

#include "core/error.h"
#include "core/numeric.h"
#include "formats/scalars.h"
#include "formats/trellis.h"

namespace pergola::convert {
namespace {

constexpr size_t side = trellis_tile_side;

// The RMS of Gaussian targets that the codebook serves best, by half bits. Finer rates mind clipping more.
float best_target_rms(int half_bits) {
  constexpr std::array<float, 17> table = {0,     0,     1.1F,  1.03F, 0.97F, 0.94F, 0.92F, 0.9F, 0.89F,
                                           0.87F, 0.84F, 0.82F, 0.79F, 0.77F, 0.75F, 0.73F, 0.71F};
  return table[half_bits];
}

// Relative to the targets' variance; a little above the bound of rate and distortion.
float expected_distortion(int half_bits) { return 1.15F * std::exp2(static_cast<float>(-half_bits)); }

uint64_t seed_of(std::string_view name) {
  return std::accumulate(name.begin(), name.end(), uint64_t{0},
                         [](uint64_t seed, unsigned char letter) { return random_bits(seed, letter); });
}

double mean_of(std::span<const float> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

// Turns wished-for sizes into signed scales, such that each run that the rotation mixes has an RMS of 1 once divided.
void finish_scales(std::vector<float>& scales, std::span<const float> energy, uint64_t seed) {
  const auto least = static_cast<float>(std::max(1e-3 * mean_of(scales), 1e-12));
  for (size_t first = 0; first < scales.size(); first += hadamard_width) {
    double sum = 0;
    for (size_t index = first; index < first + hadamard_width; ++index) {
      scales[index] = std::max(scales[index], least);
      sum += energy[index] / scales[index] / scales[index];
    }
    const auto rms = static_cast<float>(sum > 0 ? std::sqrt(sum / hadamard_width) : 1);
    for (size_t index = first; index < first + hadamard_width; ++index) {
      scales[index] *= random_bits(seed, index) % 2 == 0 ? rms : -rms;
    }
  }
}

// One matrix on its way: W = diag(input scales) H T H diag(output scales), as [input][output], where T is encoded.
class Quantizer {
 public:
  // Rounds a band of T in place, given its first input and output.
  using Rounder = std::function<void(View band, size_t input, size_t output)>;

  Quantizer(Arithmetic& arithmetic, const MatrixJob& job)
      : arithmetic_(arithmetic),
        job_(job),
        inputs_(padded(job.source.inputs)),
        outputs_(padded(job.source.outputs)),
        hessian_(job.moments != nullptr && !job.moments->hessian().empty() ? &job.moments->hessian() : nullptr) {
    choose_scales();
    const float feedback_gain = hessian_ != nullptr ? prepare_feedback() : 0;
    // The errors that are fed back add to the targets' variance.
    const float inflation = std::min(1 + feedback_gain * expected_distortion(job.half_bits), 2.0F);
    scale(std::sqrt(inflation) / best_target_rms(job.half_bits), input_scales);
  }

  // Calls take(first output, wanted weights, rounded weights) for each slice.
  template <typename Take>
  void round_slices(const Rounder& round, const Take& take) {
    for (size_t first = 0; first < outputs_; first += job_.slice_outputs) {
      Grid values = slice(first);
      rescale(values, first, std::divides());
      rotate(values);
      round_with_feedback(values, first, round);
      rotate(values);
      rescale(values, first, std::multiplies());
      take(first, slice(first), values);
    }
  }

  // With the trellis fixed, gives a slice its best output scales. Returns the Hessian times what it then still lacks.
  Grid refit_outputs(size_t first, const Grid& wanted, Grid& rounded) {
    Grid lacking = weighted(wanted);
    const Grid weighted_rounded = weighted(rounded);
    std::vector<double> cross(rounded.columns);
    std::vector<double> energy(rounded.columns);
    for (size_t input = 0; input < inputs_; ++input) {
      for (size_t column = 0; column < rounded.columns; ++column) {
        cross[column] += double{rounded[input][column]} * lacking[input][column];
        energy[column] += double{rounded[input][column]} * weighted_rounded[input][column];
      }
    }
    std::vector<float> factors(rounded.columns);
    for (size_t column = 0; column < rounded.columns; ++column) {
      factors[column] = energy[column] > 0 ? static_cast<float>(cross[column] / energy[column]) : 0;
      output_scales[first + column] *= factors[column];
    }
    for (size_t input = 0; input < inputs_; ++input) {
      for (size_t column = 0; column < rounded.columns; ++column) {
        rounded[input][column] *= factors[column];
        lacking[input][column] -= weighted_rounded[input][column] * factors[column];
      }
    }
    return lacking;
  }

  // Adds a slice's part of the least-squares equations for the input scales.
  void add_input_equations(size_t first, const Grid& rounded, const Grid& lacking) {
    if (hessian_ == nullptr) return;
    if (first == 0) {
      refit_square_ = Grid(inputs_, inputs_);
      refit_side_ = Grid(inputs_, 64);
    }
    Grid transposed(rounded.columns, inputs_);
    for (size_t input = 0; input < inputs_; ++input) {
      double sum = 0;
      for (size_t column = 0; column < rounded.columns; ++column) {
        const float weight = error_weights_[first + column];
        transposed[column][input] = weight * rounded[input][column];
        sum += double{transposed[column][input]} * weight * lacking[input][column];
      }
      refit_side_[input][0] += static_cast<float>(sum);
    }
    arithmetic_.multiply_add(1, transposed.view().transposed(), transposed.view(), refit_square_.view(),
                             Triangle::upper);
  }

  void refit_inputs() {
    if (hessian_ == nullptr) return;
    std::ranges::transform(refit_square_.values, hessian_->values, refit_square_.values.begin(), std::multiplies());
    const auto ridge = static_cast<float>(1e-6 * mean_diagonal(refit_square_));
    for (size_t input = 0; input < inputs_; ++input) refit_square_[input][input] += ridge;
    // A matrix of zeros has nothing to fit.
    if (!arithmetic_.factorize(refit_square_.view())) return;
    arithmetic_.solve(refit_square_.view().transposed(), refit_side_.view());
    arithmetic_.solve(refit_square_.view(), refit_side_.view());
    for (size_t input = 0; input < inputs_; ++input) input_scales[input] *= 1 + refit_side_[input][0];
  }

  std::vector<float> input_scales, output_scales;

 private:
  // The weights to aim at, for the outputs from `first` on.
  const Grid& slice(size_t first) {
    if (slice_first_ == first) return slice_;
    slice_first_ = first;
    slice_ = Grid(inputs_, std::min(job_.slice_outputs, outputs_ - first));
    Grid rows(side, inputs_);
    for (size_t column = 0; column < slice_.columns; column += side) {
      const auto output = static_cast<int>(first + column);
      const int count = std::clamp<int>(job_.source.outputs - output, 0, side);
      for (int row = 0; row < count; ++row) decode_row(job_.source, output + row, rows.span(row));
      for (size_t input = 0; input < inputs_; ++input) {
        for (int row = 0; row < count; ++row) slice_[input][column + row] = rows[row][input];
      }
    }
    if (job_.moments != nullptr) job_.moments->correct(slice_, first);
    return slice_;
  }

  // The mean squares of the outputs' weights.
  std::vector<float> output_energy() {
    std::vector<float> energy(outputs_);
    for (size_t first = 0; first < outputs_; first += job_.slice_outputs) {
      const Grid& weights = slice(first);
      for (size_t input = 0; input < inputs_; ++input) {
        for (size_t column = 0; column < weights.columns; ++column) {
          energy[first + column] += weights[input][column] * weights[input][column];
        }
      }
    }
    scale(1 / static_cast<float>(inputs_), energy);
    return energy;
  }

  // The mean squares of the inputs' weights, over the output scales.
  std::vector<float> input_energy() {
    std::vector<float> energy(inputs_);
    for (size_t first = 0; first < outputs_; first += job_.slice_outputs) {
      const Grid& weights = slice(first);
      for (size_t input = 0; input < inputs_; ++input) {
        for (size_t column = 0; column < weights.columns; ++column) {
          const float value = weights[input][column] / output_scales[first + column];
          energy[input] += value * value / static_cast<float>(outputs_);
        }
      }
    }
    return energy;
  }

  // An output's error follows its scale, and the others' errors rise as that falls. The sum of the costs is least with
  // scales of RMS / importance^(1/4).
  void choose_scales() {
    const auto root = [](float value) { return std::sqrt(value); };
    const uint64_t seed = seed_of(job_.source.name);
    const std::vector<float> by_output = output_energy();
    output_scales.resize(outputs_);
    std::ranges::transform(by_output, output_scales.begin(), root);
    if (const double mean = job_.importance.empty() ? 0 : mean_of(job_.importance); mean > 0) {
      for (size_t output = 0; output < job_.importance.size(); ++output) {
        output_scales[output] /= static_cast<float>(std::pow(job_.importance[output] / mean + 0.05, 0.25));
      }
    }
    finish_scales(output_scales, by_output, seed);
    for (size_t output = 0; output < outputs_; ++output) {
      error_weights_.push_back(root(by_output[output]) / output_scales[output] / output_scales[output]);
    }
    // ExLlamaV3's kernels hold scaled values in 16 bits, and expect the weights' size in the input scales.
    const double rms = std::sqrt(dot(output_scales, output_scales) / static_cast<double>(outputs_));
    scale(static_cast<float>(1 / rms), output_scales);

    const std::vector<float> by_input = input_energy();
    input_scales.resize(inputs_);
    std::ranges::transform(by_input, input_scales.begin(), root);
    finish_scales(input_scales, by_input, seed + 1);
  }

  // Factors the rotated Hessian as F^T D F, where F is a unit upper triangle of 16 x 16 blocks. Returns the mean energy
  // that a row of F draws from later bands.
  float prepare_feedback() {
    std::vector<float> scales = input_scales;
    scale(static_cast<float>(std::sqrt(static_cast<double>(inputs_) / dot(scales, scales))), scales);
    Grid rotated = *hessian_;
    for (size_t row = 0; row < inputs_; ++row) {
      for (size_t column = 0; column < inputs_; ++column) rotated[row][column] *= scales[row] * scales[column];
    }
    const auto least = static_cast<float>(1e-3 * mean_diagonal(rotated));
    for (size_t row = 0; row < inputs_; ++row) rotated[row][row] = std::max(rotated[row][row], least);
    rotate(rotated);
    feedback_ = damped_factor(arithmetic_, rotated);

    double energy = 0;
    for (size_t row = 0; row + side < inputs_; row += side) {
      Grid corner(side, side);
      for (size_t index = 0; index < side; ++index) std::copy_n(feedback_[row + index] + row, side, corner[index]);
      const size_t later = row + side;
      const size_t aligned = later / 64 * 64;
      arithmetic_.solve(corner.view(), feedback_.view().part(row, side, aligned, inputs_ - aligned));
      for (size_t index = row; index < later; ++index) {
        energy += dot(feedback_.span(index).subspan(later), feedback_.span(index).subspan(later));
      }
    }
    return static_cast<float>(energy / static_cast<double>(inputs_));
  }

  // Block LDLQ: from the last band to the first, each absorbs the errors that are already made.
  void round_with_feedback(Grid& values, size_t first_output, const Rounder& round) {
    Grid errors = values;
    const auto feed = [&](size_t row, size_t count, size_t end) {
      const size_t later = row + count;
      if (hessian_ == nullptr || later == end) return;
      arithmetic_.multiply_add(1, feedback_.view().part(row, count, later, end - later),
                               errors.view().band(later, end - later), values.view().band(row, count), Triangle::both);
    };
    for (size_t end = inputs_; end > 0; end -= hadamard_width) {
      feed(end - hadamard_width, hadamard_width, inputs_);
      for (size_t later = end; later > end - hadamard_width; later -= side) {
        const size_t row = later - side;
        feed(row, side, end);
        round(values.view().band(row, side), row, first_output);
        add_scaled(-1, values[row], side * values.columns, errors[row]);
      }
    }
  }

  template <typename Operation>
  void rescale(Grid& values, size_t first, Operation operation) const {
    for (size_t input = 0; input < inputs_; ++input) {
      for (size_t column = 0; column < values.columns; ++column) {
        values[input][column] = operation(values[input][column], input_scales[input] * output_scales[first + column]);
      }
    }
  }

  Grid weighted(const Grid& values) const {
    if (hessian_ == nullptr) return values;
    Grid result(values.rows, values.columns);
    arithmetic_.multiply_add(1, hessian_->view().transposed(), values.view(), result.view(), Triangle::both);
    return result;
  }

  Arithmetic& arithmetic_;
  const MatrixJob& job_;
  size_t inputs_, outputs_;
  const Grid* hessian_;
  std::vector<float> error_weights_;  // By output: the root of what its error costs, as its scale implies.
  Grid feedback_;
  Grid slice_;
  std::optional<size_t> slice_first_;
  Grid refit_square_, refit_side_;
};

std::vector<float> in_half_precision(std::vector<float> scales, const Matrix& source) {
  for (float& value : scales) {
    value = widen_f16(narrow_f16(value));
    if (!std::isfinite(value)) fail("the weights of {} are too large for EXL3's 16-bit scales", source.name);
  }
  return scales;
}

}  // namespace

Matrix quantized_shape(const Matrix& source, int half_bits) {
  return {.name = source.name,
          .type = TensorType::exl3,
          .outputs = source.outputs,
          .inputs = source.inputs,
          .half_bits = half_bits,
          .input_scales = std::vector<float>(padded(source.inputs)),
          .output_scales = std::vector<float>(padded(source.outputs))};
}

OwnedMatrix quantize(Arithmetic& arithmetic, const MatrixJob& job, const std::function<void(size_t)>& advance) {
  OwnedMatrix result(quantized_shape(job.source, job.half_bits));
  const size_t tile_bytes = trellis_tile_bytes(job.half_bits);
  const size_t tiles_across = padded(job.source.outputs) / side;
  Quantizer quantizer(arithmetic, job);
  quantizer.round_slices(
      [&](View band, size_t input, size_t output) {
        const size_t tile = input / side * tiles_across + output / side;
        arithmetic.encode(job.half_bits, band,
                          std::span(result.bytes).subspan(tile * tile_bytes, band.columns / side * tile_bytes));
        if (advance) advance(side * band.columns);
      },
      [&](size_t first, const Grid& wanted, Grid& rounded) {
        quantizer.add_input_equations(first, rounded, quantizer.refit_outputs(first, wanted, rounded));
      });
  quantizer.refit_inputs();
  result.matrix.input_scales = in_half_precision(quantizer.input_scales, job.source);
  result.matrix.output_scales = in_half_precision(quantizer.output_scales, job.source);
  return result;
}

OwnedMatrix imitate_quantization(Arithmetic& arithmetic, const MatrixJob& job) {
  const Matrix& source = job.source;
  OwnedMatrix result({.name = source.name, .outputs = source.outputs, .inputs = source.inputs});
  // Even steps of this size leave the trellis's error.
  const float step = best_target_rms(job.half_bits) * std::sqrt(12 * expected_distortion(job.half_bits));
  Quantizer quantizer(arithmetic, job);
  quantizer.round_slices(
      [&](View band, size_t /*input*/, size_t /*output*/) {
        for (float& value : std::span(band.data, side * band.columns)) value = step * std::rint(value / step);
      },
      [&](size_t first, const Grid& wanted, Grid& rounded) {
        quantizer.refit_outputs(first, wanted, rounded);
        for (size_t output = first; output < std::min<size_t>(first + rounded.columns, source.outputs); ++output) {
          for (int input = 0; input < source.inputs; ++input) {
            std::memcpy(&result.bytes[(output * source.inputs + input) * sizeof(float)],
                        &rounded[input][output - first], sizeof(float));
          }
        }
      });
  return result;
}

WeightEnergy weight_energy(const Matrix& matrix) {
  WeightEnergy energy{std::vector<float>(matrix.outputs), std::vector<float>(matrix.inputs)};
  std::vector<float> row(matrix.inputs);
  for (int output = 0; output < matrix.outputs; ++output) {
    decode_row(matrix, output, row);
    energy.by_output[output] = static_cast<float>(dot(row, row) / matrix.inputs);
    for (int input = 0; input < matrix.inputs; ++input) energy.by_input[input] += row[input] * row[input];
  }
  scale(1 / static_cast<float>(matrix.outputs), energy.by_input);
  return energy;
}

}  // namespace pergola::convert
