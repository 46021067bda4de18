#include "convert/block_calibrator.h"

#include <algorithm>
#include <cmath>

namespace pergola::convert {
namespace {

std::vector<int> inner_widths(const ModelConfig& config, int block) {
  if (block == block_count(config)) return {};
  if (is_mixer(block)) {
    return {config.layers[block / 2] == Mixer::attention ? config.attention.head_count * config.attention.head_size
                                                         : config.delta.value_head_count * delta_head_size};
  }
  std::vector<int> widths(config.experts.count, config.experts.width);
  widths.push_back(widths.empty() ? config.feed_forward_size : config.experts.shared_width);
  return widths;
}

float inverse_rms(std::span<const float> values, float epsilon) {
  return static_cast<float>(1 / std::sqrt(dot(values, values) / static_cast<double>(values.size()) + epsilon));
}

}  // namespace

BlockCalibrator::BlockCalibrator(Arithmetic& arithmetic, const Checkpoint& model, int block, size_t row_count)
    : arithmetic_(arithmetic),
      model_(model),
      block_(block),
      row_count_(row_count),
      hidden_(model.config().hidden_size),
      norm_(model.vector(block == block_count(model.config()) ? "norm" : block_norm_name(block))),
      inputs_(arithmetic, 0),
      inner_widths_(inner_widths(model.config(), block)) {
  for (const int width : inner_widths_) inner_energy_.emplace_back(width);
}

Grid BlockCalibrator::normed(std::span<const float> residuals) const {
  Grid result(residuals.size() / hidden_, padded(hidden_));
  for (size_t token = 0; token < result.rows; ++token) {
    const std::span<const float> values = residuals.subspan(token * hidden_, hidden_);
    std::ranges::transform(values, norm_, result[token], std::multiplies());
    scale(inverse_rms(values, model_.config().norm_epsilon), result.span(token));
  }
  return result;
}

void BlockCalibrator::read_inputs(const Grid& source, const Grid* working) {
  const int width = model_.config().hidden_size;
  inputs_ = Moments(arithmetic_, width, working != nullptr ? Moments::Drift::of_inputs : Moments::Drift::none, width);
  for (size_t row = 0; row < row_count_; ++row) {
    Grid theirs = normed(source.span(row));
    if (working == nullptr) {
      inputs_.add(theirs);
      continue;
    }
    const Grid ours = normed(working->span(row));
    add_scaled(-1, ours.values.data(), ours.values.size(), theirs.values.data());
    inputs_.add(ours, theirs);
  }
  inputs_.finish();
}

void BlockCalibrator::start_inner(Moments::Drift drift) {
  for (const int width : inner_widths_) inner_.emplace_back(arithmetic_, width, drift, model_.config().hidden_size);
}

std::span<const float> BlockCalibrator::add_inner(BlockRunner& runner, std::span<const float> residuals,
                                                  std::span<const float> wanted, const cpu::Watcher& also) {
  Grid inputs;
  const std::span<const float> result = runner.run(residuals, [&](int expert, cpu::Rows rows, int count) {
    if (also) also(expert, rows, count);
    inputs = Grid(count, padded(inner_widths_[expert]));
    for (int token = 0; token < count; ++token) std::copy_n(rows[token], inner_widths_[expert], inputs[token]);
    if (has_experts()) inner_[expert].add(inputs);
  });
  if (has_experts()) return result;

  // Every reader of the residual norms it, so an error counts in proportion to the token's size.
  Grid drift(wanted.size() / hidden_, padded(hidden_));
  for (size_t token = 0; token < inputs.rows; ++token) {
    const std::span<const float> right = (wanted.empty() ? result : wanted).subspan(token * hidden_, hidden_);
    const float weight = inverse_rms(right, model_.config().norm_epsilon);
    scale(weight, inputs.span(token));
    if (wanted.empty()) continue;
    std::ranges::transform(right, result.subspan(token * hidden_), drift[token],
                           [&](float theirs, float ours) { return weight * (theirs - ours); });
  }
  inner_[0].add(inputs, drift);
  return result;
}

void BlockCalibrator::advance_source(BlockRunner& runner, Grid& source, bool read_inner) {
  const cpu::Watcher add_energy = [&](int expert, cpu::Rows rows, int count) {
    std::vector<float>& energy = inner_energy_[expert];
    for (int token = 0; token < count; ++token) {
      for (size_t index = 0; index < energy.size(); ++index) energy[index] += rows[token][index] * rows[token][index];
    }
  };
  if (read_inner) start_inner(Moments::Drift::none);
  for (size_t row = 0; row < source.rows; ++row) {
    const std::span<const float> before = source.span(row);
    const std::span<const float> after = row >= row_count_ ? runner.run(before)
                                         : read_inner      ? add_inner(runner, before, {}, add_energy)
                                                           : runner.run(before, add_energy);
    std::ranges::copy(after, source[row]);
  }
  for (Moments& moments : inner_) moments.finish();
}

void BlockCalibrator::read_inner(BlockRunner& runner, const Grid& working, const Grid& source) {
  // An expert sees too few tokens to learn the drift, and shares each with other experts.
  start_inner(has_experts() ? Moments::Drift::none : Moments::Drift::of_outputs);
  for (size_t row = 0; row < row_count_; ++row) add_inner(runner, working.span(row), source.span(row), nullptr);
  for (Moments& moments : inner_) moments.finish();
}

MatrixJob BlockCalibrator::job(const Group& group, const BlockMatrix& matrix, int half_bits) const {
  MatrixJob result{model_.matrix(matrix.name), half_bits, group.ends_block ? &inner_[matrix.expert] : &inputs_};
  if (group.ends_block) {
    // Errors of one size cost the same anywhere in the residual.
    result.importance = weight_energy(result.source).by_output;
  } else if (!is_mixer(block_)) {
    // A neuron matters as much as it adds to the residual.
    const std::string down = matrix.name.substr(0, matrix.name.rfind('.')) + ".down_proj";
    result.importance = weight_energy(model_.matrix(down)).by_input;
    std::ranges::transform(result.importance, inner_energy_[matrix.expert], result.importance.begin(),
                           std::multiplies());
  }
  return result;
}

}  // namespace pergola::convert
