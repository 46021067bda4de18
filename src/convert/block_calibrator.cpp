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

}  // namespace

BlockCalibrator::BlockCalibrator(Arithmetic& arithmetic, const Checkpoint& model, int block, size_t row_count)
    : arithmetic_(arithmetic),
      model_(model),
      block_(block),
      row_count_(row_count),
      hidden_(model.config().hidden_size),
      norm_(
          to_device(arithmetic, model.vector(block == block_count(model.config()) ? "norm" : block_norm_name(block)))),
      inputs_(arithmetic, 0),
      inner_widths_(inner_widths(model.config(), block)) {
  for (const int width : inner_widths_) inner_energy_.emplace_back(arithmetic, width);
}

Grid BlockCalibrator::inverse_sizes(ConstView residuals) const {
  std::vector<float> factors;
  for (const double sum : row_sums(arithmetic_, Terms(1, residuals, residuals))) {
    factors.push_back(static_cast<float>(1 / std::sqrt(sum / hidden_ + model_.config().norm_epsilon)));
  }
  return to_device(arithmetic_, factors, factors.size());
}

Grid BlockCalibrator::normed(ConstView residuals) const {
  Grid result = zeros(arithmetic_, residuals.rows, padded(hidden_));
  arithmetic_.combine(result.view().strip(0, hidden_), 0, Terms(1, residuals, norm_, inverse_sizes(residuals)));
  return result;
}

void BlockCalibrator::read_inputs(const Stream& source, const Stream* working) {
  inputs_ =
      Moments(arithmetic_, hidden_, working != nullptr ? Moments::Drift::of_inputs : Moments::Drift::none, hidden_);
  for (size_t row = 0; row < row_count_; ++row) {
    Grid theirs = normed(source.row(row));
    if (working == nullptr) {
      inputs_.add(theirs);
      continue;
    }
    const Grid ours = normed(working->row(row));
    arithmetic_.combine(theirs, 1, Terms(-1, ours));
    inputs_.add(ours, theirs);
  }
  inputs_.finish();
}

void BlockCalibrator::start_inner(Moments::Drift drift) {
  for (const int width : inner_widths_) inner_.emplace_back(arithmetic_, width, drift, hidden_);
}

ConstView BlockCalibrator::add_inner(BlockRunner& runner, ConstView residuals, ConstView wanted, const Watcher& also) {
  Grid inputs;
  const ConstView result = runner.run(residuals, [&](int expert, const float* rows, size_t stride, int count) {
    if (also) also(expert, rows, stride, count);
    inputs = copy_of(arithmetic_, inner_view(expert, rows, stride, count), padded(inner_widths_[expert]));
    if (has_experts()) inner_[expert].add(inputs);
  });
  if (has_experts()) return result;

  // Every reader of the residual norms it, so an error counts in proportion to the token's size.
  const Grid weights = inverse_sizes(wanted.rows == 0 ? result : wanted);
  multiply(arithmetic_, inputs, weights);
  Grid drift;
  if (wanted.rows > 0) {
    drift = copy_of(arithmetic_, wanted, padded(hidden_));
    arithmetic_.combine(drift.view().strip(0, hidden_), 1, Terms(-1, result));
    multiply(arithmetic_, drift, weights);
  }
  inner_[0].add(inputs, drift);
  return result;
}

void BlockCalibrator::advance_source(BlockRunner& runner, Stream& source, bool read_inner) {
  const Watcher add_energy = [&](int expert, const float* rows, size_t stride, int count) {
    const ConstView inputs = inner_view(expert, rows, stride, count);
    inner_energy_[expert].add(arithmetic_, Terms(1, inputs, inputs).transposed());
  };
  // Only a feed-forward block's jobs ask for it.
  const Watcher watcher = is_mixer(block_) ? nullptr : add_energy;
  if (read_inner) start_inner(Moments::Drift::none);
  for (size_t row = 0; row < source.shape().rows; ++row) {
    const Grid before = source.row(row);
    source.set_row(row, row >= row_count_ ? runner.run(before)
                        : read_inner      ? add_inner(runner, before, {}, watcher)
                                          : runner.run(before, watcher));
  }
  for (Moments& moments : inner_) moments.finish();
}

void BlockCalibrator::read_inner(BlockRunner& runner, const Stream& working, const Stream& source) {
  inputs_ = Moments(arithmetic_, 0);
  // An expert sees too few tokens to learn the drift, and shares each with other experts.
  start_inner(has_experts() ? Moments::Drift::none : Moments::Drift::of_outputs);
  for (size_t row = 0; row < row_count_; ++row) add_inner(runner, working.row(row), source.row(row), nullptr);
  for (Moments& moments : inner_) moments.finish();
}

std::vector<MatrixJob> BlockCalibrator::jobs(const Group& group, int half_bits) const {
  std::vector<MatrixJob> result;
  for (const auto& [name, expert] : group.matrices) {
    MatrixJob& job =
        result.emplace_back(MatrixJob{model_.matrix(name), half_bits, group.ends_block ? &inner_[expert] : &inputs_});
    if (group.ends_block) {
      // Errors of one size cost the same anywhere in the residual.
      job.importance = weight_energy(arithmetic_, job.source).by_output;
    } else if (!is_mixer(block_)) {
      // A neuron matters as much as it adds to the residual.
      const std::string down = name.substr(0, name.rfind('.')) + ".down_proj";
      job.importance = weight_energy(arithmetic_, model_.matrix(down)).by_input;
      std::ranges::transform(job.importance, inner_energy_[expert].read_floats(arithmetic_), job.importance.begin(),
                             std::multiplies());
    }
  }
  return result;
}

}  // namespace pergola::convert
