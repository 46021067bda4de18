#include "convert/block_runner.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "convert/algebra.h"
#include "convert/blocks.h"
#include "convert/patched_checkpoint.h"
#include "core/error.h"

namespace pergola::convert {

// The parts of a layer are placed apart as they are for experts on the CPU.
Placement BlockRunner::place(const Device& device, const Checkpoint& model) {
  const DeviceKind kind = device.backend().kind;
  const LayerRange layers = {block_ / 2, block_ < block_count(config_) ? 1 : 0, !is_mixer(block_)};
  const size_t bytes = stage_bytes(config_, measure_weights(trunk_of(model), kind), kind, layers, pools_).total();
  // What a watcher is shown lies outside the reserve.
  const size_t shown_width = widest_input(config_) + (config_.experts.chosen + size_t{1}) * config_.experts.width;
  room_ = arithmetic_.set_aside(bytes + pools_.prefill_rows * shown_width * sizeof(float));
  return {.backend = device.backend(),
          .layers = layers,
          .reserved_bytes = bytes,
          .make_backend = [this](const BackendOptions& options) { return make_watched_backend(options, watcher_); }};
}

BlockRunner::BlockRunner(const Device& device, const Checkpoint& model, int block, int row_length)
    : arithmetic_(device.arithmetic()),
      config_(model.config()),
      block_(block),
      pools_{.page_count = divide_up(std::max(row_length, max_decode_rows), page_tokens),
             .slot_count = 1,
             .prefill_rows = std::max(row_length, max_decode_rows),
             .context = std::max(row_length, max_decode_rows),
             .offloaded_layers = static_cast<int>(config_.layers.size())},
      stage_(trunk_of(model), place(device, model), pools_, config_.vocabulary_size),
      pages_(pools_.page_count) {
  std::iota(pages_.begin(), pages_.end(), 0);
}

// The last result lies in the back end's memory, and may still be on its way out.
BlockRunner::~BlockRunner() {
  try {
    arithmetic_.wait();
  } catch (const DeviceError&) {
    // The next call reports it.
  }
}

void BlockRunner::prefill(ConstView residuals) {
  const auto count = static_cast<int>(residuals.rows);
  std::vector<Row> rows(count);
  for (int index = 0; index < count; ++index) rows[index] = {index - 1, {index, index, index}};
  const Run sequence{.row_count = count, .pages = pages_, .state_target = pools_.prefill_cell()};
  if (const Extent state = stage_.state(0); state.bytes > 0) stage_.backend().clear(state.memory, state.bytes);
  float* inputs = stage_.backend().begin({StepKind::prefill, {&sequence, 1}, rows}).data();
  arithmetic_.combine({inputs, residuals.rows, residuals.columns, residuals.columns}, 0, Terms(1, residuals));
  arithmetic_.wait();
  stage_.run(Program::trunk, {block_, block_ + 1});
}

ConstView BlockRunner::run(ConstView residuals, Watcher watcher) {
  watcher_ = std::move(watcher);
  prefill(residuals);
  const ConstView result = {stage_.backend().emitted().data(), residuals.rows, residuals.columns, residuals.columns};
  if (!std::isfinite(dot(arithmetic_, result, result))) fail("the activations of layer {} are not finite", block_ / 2);
  return result;
}

void BlockRunner::advance(Stream& stream) {
  for (size_t row = 0; row < stream.shape().rows; ++row) stream.set_row(row, run(stream.row(row)));
}

Grid BlockRunner::predict(ConstView residuals, int token_count) {
  Grid logits = zeros(arithmetic_, residuals.rows, config_.vocabulary_size);
  prefill(residuals);
  std::vector<int32_t> cells(residuals.rows);
  std::iota(cells.begin(), cells.end(), pools_.prefill_cell());
  stage_.backend().begin({.outputs = cells});
  stage_.run(Program::score);
  stage_.backend().read_logits({logits.view().data, logits.rows * logits.columns});
  arithmetic_.log_softmax(logits.view().strip(0, token_count));
  return logits;
}

std::vector<double> divergences(Arithmetic& arithmetic, BlockRunner& reference_head, const Stream& reference,
                                BlockRunner& head, std::span<const Stream> streams, size_t first_row, int token_count) {
  const size_t start = first_row * reference.shape().length;
  const size_t end = reference.shape().token_count();
  Sums sums(arithmetic, streams.size() * max_decode_rows);
  for (size_t first = start; first < end; first += max_decode_rows) {
    const size_t count = std::min<size_t>(max_decode_rows, end - first);
    const Grid expected = reference_head.predict(reference.tokens(first, count), token_count);
    Grid probabilities = copy_of(arithmetic, expected.view().strip(0, token_count));
    arithmetic.exponentiate(probabilities);
    for (size_t index = 0; index < streams.size(); ++index) {
      Grid excess = head.predict(streams[index].tokens(first, count), token_count);
      arithmetic.combine(excess, -1, Terms(1, expected));
      sums.add(arithmetic, Terms(1, probabilities, excess), index * max_decode_rows);
    }
  }
  const std::vector<double> parts = sums.read(arithmetic);
  std::vector<double> means(streams.size());
  for (size_t index = 0; index < parts.size(); ++index) {
    means[index / max_decode_rows] += parts[index] / static_cast<double>(end - start);
  }
  return means;
}

}  // namespace pergola::convert
