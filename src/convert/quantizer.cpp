#include "convert/quantizer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "convert/vectors.h"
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

std::vector<float> reciprocals(std::span<const float> values) {
  std::vector<float> result(values.size());
  std::ranges::transform(values, result.begin(), [](float value) { return 1 / value; });
  return result;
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
      Grid values = copy_of(arithmetic_, slice(first));
      const auto own_scales = std::span(output_scales).subspan(first, values.columns);
      rescale(values, reciprocals(input_scales), reciprocals(own_scales));
      arithmetic_.rotate(values);
      round_with_feedback(values, first, round);
      // The refit needs the room.
      if (first + values.columns == outputs_) feedback_ = {};
      arithmetic_.rotate(values);
      rescale(values, input_scales, own_scales);
      take(first, slice(first), values);
    }
  }

  // With the trellis fixed, gives a slice its best output scales. Returns the Hessian times what it then still lacks.
  Grid refit_outputs(size_t first, ConstView wanted, View rounded) {
    Grid lacking = weighted(wanted);
    const Grid weighted_rounded = weighted(rounded);
    const std::vector<double> cross = row_sums(arithmetic_, Terms(1, rounded, lacking).transposed());
    const std::vector<double> energy = row_sums(arithmetic_, Terms(1, rounded, weighted_rounded).transposed());
    std::vector<float> factors(rounded.columns);
    for (size_t column = 0; column < rounded.columns; ++column) {
      factors[column] = energy[column] > 0 ? static_cast<float>(cross[column] / energy[column]) : 0;
      output_scales[first + column] *= factors[column];
    }
    const Grid by_output = to_device(arithmetic_, factors);
    multiply(arithmetic_, rounded, by_output);
    arithmetic_.combine(lacking, 1, Terms(-1, weighted_rounded, by_output));
    return lacking;
  }

  // Adds a slice's part of the least-squares equations for the input scales.
  void add_input_equations(size_t first, ConstView rounded, Grid lacking) {
    if (hessian_ == nullptr) return;
    const Grid weights = to_device(arithmetic_, std::span(error_weights_).subspan(first, rounded.columns));
    multiply(arithmetic_, lacking, weights);
    refit_side_.add(arithmetic_, Terms(1, rounded, weights, lacking));
    lacking = {};
    if (first == 0) refit_square_ = zeros(arithmetic_, inputs_, inputs_);
    Grid transposed = zeros(arithmetic_, rounded.columns, inputs_);
    arithmetic_.combine(transposed, 0, Terms(1, rounded, weights).transposed());
    arithmetic_.multiply_add(1, transposed.view().transposed(), transposed, refit_square_, Triangle::upper);
  }

  void refit_inputs() {
    if (hessian_ == nullptr) return;
    multiply(arithmetic_, refit_square_, *hessian_);
    damp(arithmetic_, refit_square_, 1e-6);
    // A matrix of zeros has nothing to fit.
    if (!factorize(arithmetic_, refit_square_)) return;
    // Products take no fewer columns.
    Grid changes = copy_of(arithmetic_, to_device(arithmetic_, refit_side_.read_floats(arithmetic_), inputs_), 64);
    solve(arithmetic_, refit_square_.view().transposed(), changes);
    solve(arithmetic_, refit_square_, changes);
    std::ranges::transform(input_scales, to_host(arithmetic_, changes.view().strip(0, 1)), input_scales.begin(),
                           [](float old, float change) { return old * (1 + change); });
  }

  std::vector<float> input_scales, output_scales;

 private:
  // The weights to aim at, for the outputs from `first` on.
  ConstView slice(size_t first) {
    if (slice_first_ == first) return slice_;
    slice_first_ = first;
    slice_ = {};
    slice_ = zeros(arithmetic_, inputs_, std::min(job_.slice_outputs, outputs_ - first));
    load_weights(arithmetic_, job_.source, first, slice_.view().transposed());
    if (job_.moments != nullptr) job_.moments->correct(arithmetic_, slice_, first);
    return slice_;
  }

  // The mean squares of the outputs' weights.
  std::vector<float> output_energy() {
    Sums energy(arithmetic_, outputs_);
    for (size_t first = 0; first < outputs_; first += job_.slice_outputs) {
      const ConstView weights = slice(first);
      energy.add(arithmetic_, Terms(1 / static_cast<float>(inputs_), weights, weights).transposed(), first);
    }
    return energy.read_floats(arithmetic_);
  }

  // The mean squares of the inputs' weights, over the output scales.
  std::vector<float> input_energy() {
    std::vector<float> inverse_squares = reciprocals(output_scales);
    for (float& value : inverse_squares) value *= value;
    const Grid by_output = to_device(arithmetic_, inverse_squares);
    Sums energy(arithmetic_, inputs_);
    for (size_t first = 0; first < outputs_; first += job_.slice_outputs) {
      const ConstView weights = slice(first);
      energy.add(arithmetic_, Terms(1 / static_cast<float>(outputs_), weights, weights,
                                    by_output.view().strip(first, weights.columns)));
    }
    return energy.read_floats(arithmetic_);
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
    feedback_ = damped_factor(arithmetic_, [&] {
      Grid rotated = copy_of(arithmetic_, *hessian_);
      rescale(rotated, scales, scales);
      std::vector<float> diagonal = to_host(arithmetic_, rotated.view().diagonal());
      const auto least = static_cast<float>(1e-3 * mean_of(diagonal));
      for (float& value : diagonal) value = std::max(value, least);
      arithmetic_.combine(rotated.view().diagonal(), 0, Terms(1, to_device(arithmetic_, diagonal)));
      arithmetic_.rotate(rotated);
      return rotated;
    });
    for (size_t row = 0; row < inputs_; row += side) {
      const View band = feedback_.view().band(row, side);
      const size_t later = row + side;
      if (later < inputs_) arithmetic_.solve_leaf(band.strip(row, side), band.strip(later, inputs_ - later));
      arithmetic_.combine(band.strip(0, later), 0, Terms(0));
    }
    return static_cast<float>(dot(arithmetic_, feedback_, feedback_) / static_cast<double>(inputs_));
  }

  // Block LDLQ: from the last band to the first, each absorbs the errors that are already made.
  void round_with_feedback(View values, size_t first_output, const Rounder& round) {
    if (hessian_ == nullptr) {
      for (size_t row = 0; row < inputs_; row += side) round(values.band(row, side), row, first_output);
      return;
    }
    Grid errors = copy_of(arithmetic_, values);
    // The errors of `count` rows from `row` on, to the rows from `first` up to them.
    const auto feed = [&](size_t row, size_t count, size_t first) {
      if (first == row) return;
      arithmetic_.multiply_add(1, feedback_.view().part(first, row - first, row, count), errors.view().band(row, count),
                               values.band(first, row - first), Triangle::both);
    };
    for (size_t end = inputs_; end > 0; end -= hadamard_width) {
      const size_t first = end - hadamard_width;
      for (size_t later = end; later > first; later -= side) {
        const size_t row = later - side;
        round(values.band(row, side), row, first_output);
        arithmetic_.combine(errors.view().band(row, side), 1, Terms(-1, values.band(row, side)));
        feed(row, side, first);
      }
      feed(first, hadamard_width, 0);
    }
  }

  void rescale(View values, std::span<const float> by_row, std::span<const float> by_column) const {
    multiply(arithmetic_, values, to_device(arithmetic_, by_row, values.rows), to_device(arithmetic_, by_column));
  }

  Grid weighted(ConstView values) const {
    if (hessian_ == nullptr) return copy_of(arithmetic_, values);
    Grid result = zeros(arithmetic_, values.rows, values.columns);
    arithmetic_.multiply_add(1, hessian_->view().transposed(), values, result, Triangle::both);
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
  Grid refit_square_;
  Sums refit_side_{arithmetic_, inputs_};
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
  const Memory tiles = arithmetic.allocate(result.bytes.size());
  Quantizer quantizer(arithmetic, job);
  quantizer.round_slices(
      [&](View band, size_t input, size_t output) {
        const size_t tile = input / side * tiles_across + output / side;
        arithmetic.encode(job.half_bits, band, tiles.get() + tile * tile_bytes);
        if (advance) advance(side * band.columns);
      },
      [&](size_t first, ConstView wanted, View rounded) {
        quantizer.add_input_equations(first, rounded, quantizer.refit_outputs(first, wanted, rounded));
      });
  quantizer.refit_inputs();
  arithmetic.download(result.bytes, tiles.get());
  result.matrix.bias = job.source.bias;
  result.matrix.input_scales = in_half_precision(quantizer.input_scales, job.source);
  result.matrix.output_scales = in_half_precision(quantizer.output_scales, job.source);
  return result;
}

OwnedMatrix imitate_quantization(Arithmetic& arithmetic, const MatrixJob& job) {
  const Matrix& source = job.source;
  OwnedMatrix result(
      {.name = source.name, .type = TensorType::f16, .outputs = source.outputs, .inputs = source.inputs});
  // Even steps of this size leave the trellis's error.
  const float step = best_target_rms(job.half_bits) * std::sqrt(12 * expected_distortion(job.half_bits));
  Quantizer quantizer(arithmetic, job);
  quantizer.round_slices([&](View band, size_t /*input*/, size_t /*output*/) { arithmetic.round(band, step); },
                         [&](size_t first, ConstView wanted, View rounded) {
                           quantizer.refit_outputs(first, wanted, rounded);
                           const size_t count = std::min(rounded.columns, source.outputs - first);
                           const size_t row_bytes = source.inputs * sizeof(uint16_t);
                           const Memory halves = arithmetic.allocate(count * row_bytes);
                           arithmetic.narrow(rounded.part(0, source.inputs, 0, count).transposed(), halves.get());
                           arithmetic.download(std::span(result.bytes).subspan(first * row_bytes, count * row_bytes),
                                               halves.get());
                         });
  return result;
}

std::vector<OwnedMatrix> for_each_job(Arithmetic& arithmetic, std::span<const MatrixJob> jobs,
                                      const std::function<OwnedMatrix(Arithmetic&, const MatrixJob&)>& make) {
  // Several of these fit any card, and one does not keep it busy.
  constexpr size_t small_weights = 8 << 20;
  constexpr int few_inputs = 4608;
  std::vector<OwnedMatrix> results(jobs.size());
  std::vector<size_t> small;
  for (size_t index = 0; index < jobs.size(); ++index) {
    const Matrix& source = jobs[index].source;
    if (source.inputs <= few_inputs && padded(source.inputs) * padded(source.outputs) <= small_weights) {
      small.push_back(index);
    } else {
      results[index] = make(arithmetic, jobs[index]);
    }
  }
  arithmetic.for_each(small.size(),
                      [&](size_t index, Arithmetic& lane) { results[small[index]] = make(lane, jobs[small[index]]); });
  return results;
}

WeightEnergy weight_energy(Arithmetic& arithmetic, const Matrix& matrix) {
  Grid weights = zeros(arithmetic, matrix.outputs, matrix.inputs);
  load_weights(arithmetic, matrix, 0, weights);
  const auto mean_squares = [&](ConstView rows) {
    Sums sums(arithmetic, rows.rows);
    sums.add(arithmetic, Terms(1 / static_cast<float>(rows.columns), rows, rows));
    return sums.read_floats(arithmetic);
  };
  return {mean_squares(weights), mean_squares(weights.view().transposed())};
}

}  // namespace pergola::convert
