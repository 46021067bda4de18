#include "convert/block_runner.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "convert/blocks.h"
#include "convert/patched_checkpoint.h"
#include "core/error.h"

namespace pergola::convert {
namespace {

// The parts of a layer are placed apart as they are for experts on the CPU.
Placement place(const Checkpoint& model, int block, const PoolShape& pools, int thread_count, BackendFactory factory) {
  const LayerRange layers = {block / 2, block < block_count(model.config()) ? 1 : 0, !is_mixer(block)};
  const ModelCost cost = measure_weights(trunk_of(model), DeviceKind::cpu);
  return {.backend = {.thread_count = thread_count},
          .layers = layers,
          .reserved_bytes = stage_bytes(model.config(), cost, DeviceKind::cpu, layers, pools).total(),
          .make_backend = std::move(factory)};
}

}  // namespace

Grid embed(const Checkpoint& model, std::span<const Token> tokens, int row_length) {
  const Matrix embedding = model.matrix("embed_tokens");
  const size_t hidden = embedding.inputs;
  Grid stream(tokens.size() / row_length, row_length * hidden);
  for (size_t index = 0; index < stream.rows * row_length; ++index) {
    decode_row(embedding, tokens[index], std::span(stream.values).subspan(index * hidden, hidden));
  }
  return stream;
}

BlockRunner::BlockRunner(const Checkpoint& model, int block, int row_length, int thread_count)
    : config_(model.config()),
      block_(block),
      pools_{.page_count = divide_up(row_length, page_tokens),
             .slot_count = 1,
             .prefill_rows = std::max(row_length, max_decode_rows),
             .context = row_length,
             .offloaded_layers = static_cast<int>(config_.layers.size())},
      stage_(trunk_of(model),
             place(model, block, pools_, thread_count,
                   [this](const BackendOptions& options) {
                     return cpu::make_watched_backend(options, [this](int expert, cpu::Rows inputs, int count) {
                       if (*watcher_) (*watcher_)(expert, inputs, count);
                     });
                   }),
             pools_, config_.vocabulary_size),
      pages_(pools_.page_count) {
  std::iota(pages_.begin(), pages_.end(), 0);
}

void BlockRunner::prefill(std::span<const float> residuals) {
  const auto count = static_cast<int>(residuals.size() / config_.hidden_size);
  std::vector<Row> rows(count);
  for (int index = 0; index < count; ++index) rows[index] = {index - 1, {index, index, index}};
  const Run sequence{.row_count = count, .pages = pages_, .state_target = pools_.prefill_cell()};
  if (const Extent state = stage_.state(0); state.bytes > 0) stage_.backend().clear(state.memory, state.bytes);
  std::ranges::copy(residuals, stage_.backend().begin({StepKind::prefill, {&sequence, 1}, rows}).begin());
  stage_.run(Program::trunk, {block_, block_ + 1});
}

std::span<const float> BlockRunner::run(std::span<const float> residuals, const cpu::Watcher& watcher) {
  watcher_ = &watcher;
  prefill(residuals);
  const std::span<const float> result = stage_.backend().emitted();
  if (!std::isfinite(dot(result, result))) fail("the activations of layer {} are not finite", block_ / 2);
  return result;
}

void BlockRunner::advance(Grid& stream) {
  for (size_t row = 0; row < stream.rows; ++row) std::ranges::copy(run(stream.span(row)), stream[row]);
}

Grid BlockRunner::predict(std::span<const float> residuals, int token_count) {
  prefill(residuals);
  std::vector<int32_t> cells(residuals.size() / config_.hidden_size);
  std::iota(cells.begin(), cells.end(), pools_.prefill_cell());
  stage_.backend().begin({.outputs = cells});
  stage_.run(Program::score);
  Grid logits(cells.size(), config_.vocabulary_size);
  stage_.backend().read_logits(logits.values);

  Grid result(cells.size(), token_count);
  for (size_t row = 0; row < result.rows; ++row) {
    const std::span<const float> values = logits.span(row).first(token_count);
    const float peak = std::ranges::max(values);
    double sum = 0;
    for (const float value : values) sum += std::exp(value - peak);
    const auto shift = static_cast<float>(std::log(sum));
    std::ranges::transform(values, result[row], [&](float value) { return value - peak - shift; });
  }
  return result;
}

std::vector<double> divergences(BlockRunner& reference_head, const Grid& reference, BlockRunner& head,
                                std::span<const Grid> streams, size_t first_row, int hidden_size, int token_count) {
  const size_t start = first_row * reference.columns;
  const size_t end = reference.values.size();
  const size_t chunk = static_cast<size_t>(max_decode_rows) * hidden_size;
  const size_t counted_tokens = (end - start) / hidden_size;
  std::vector<double> means(streams.size());
  for (size_t first = start; first < end; first += chunk) {
    const auto part = [&](const Grid& stream) {
      return std::span(stream.values).subspan(first, std::min(chunk, end - first));
    };
    const Grid expected = reference_head.predict(part(reference), token_count);
    std::vector<float> probabilities(expected.values.size());
    std::ranges::transform(expected.values, probabilities.begin(), [](float value) { return std::exp(value); });
    for (size_t index = 0; index < streams.size(); ++index) {
      Grid actual = head.predict(part(streams[index]), token_count);
      add_scaled(-1, expected.values.data(), actual.values.size(), actual.values.data());
      means[index] -= dot(probabilities, actual.values) / static_cast<double>(counted_tokens);
    }
  }
  return means;
}

}  // namespace pergola::convert
