#include "model/support/probe.h"

#include <algorithm>
#include <numeric>

#include "model/shards/divider.h"

namespace pergola::testing {
namespace {

constexpr int slot = 1;

std::vector<Placement> place(const ModelFiles& files, const ProbeOptions& options, const PoolShape& pools) {
  const ModelConfig& config = files.trunk->config();
  std::vector<Placement> placements;
  const auto boundary = [&](size_t index) {
    return static_cast<int>(config.layers.size() * index / options.devices.size());
  };
  const auto add = [&](DeviceKind kind, const LayerRange& layers) {
    placements.push_back(
        {.backend = {.kind = kind, .eight_bit_prefill = options.eight_bit_prefill, .peer_access = options.peer_access},
         .layers = layers,
         .reserved_bytes =
             stage_bytes(config, measure_weights(files, kind, layers.shard), kind, layers, pools).total()});
  };
  if (!options.tensor_shares.empty()) {
    for (const Shard& shard : ShardDivider(*files.trunk).divide(options.tensor_shares))
      add(options.devices[placements.size()], {.count = static_cast<int>(config.layers.size()), .shard = shard});
    return placements;
  }
  if (pools.offloaded_layers > 0) add(DeviceKind::cpu, {0, pools.offloaded_layers, true});
  for (size_t index = 0; index < options.devices.size(); ++index) {
    LayerRange layers = {.first = boundary(index),
                         .count = boundary(index + 1) - boundary(index),
                         .starts_early = index == 1,
                         .ends_early = index == 0 && options.devices.size() > 1};
    const int first = layers.first - (layers.starts_early ? 1 : 0);
    const int end = std::min(layers.first + layers.count - (layers.ends_early ? 1 : 0), pools.offloaded_layers);
    if (options.streaming_rows > 0 && end > first) layers.streamed = {first, end - first};
    if (options.streaming_rows > 0 && pools.offloaded_layers == 0 && index == 1) layers.streamed = {0, first};
    if (options.cached_experts > 0) {
      layers.expert_cache =
          expert_cache_shape(config, measure_weights(files, options.devices[index]), layers, options.cached_experts);
    }
    add(options.devices[index], layers);
  }
  return placements;
}

struct Rows {
  std::vector<Row> rows;
  std::vector<RowInput> inputs;

  int size() const { return static_cast<int>(rows.size()); }
  void add(Token token, int parent, int position, int source = 0) {
    rows.push_back({parent, {position, position, position}, source});
    inputs.push_back({.token = token});
  }
};

std::vector<int32_t> run_of(int first, int count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

}  // namespace

Probe::Probe(const std::string& location, const ProbeOptions& options)
    : files_(open_model_files(location, options.draft_location)),
      pools_{.page_count = divide_up(options.context, page_tokens),
             .slot_count = 2,
             .prefill_rows = options.context,
             .context = options.context,
             .kv_format = options.kv_format,
             .mtp = files_.draft != nullptr,
             .offloaded_layers = options.offloaded_layers,
             .streaming_rows = options.streaming_rows},
      placements_(place(files_, options, pools_)),
      model_(files_, placements_, pools_, files_.trunk->config().vocabulary_size),
      pages_(run_of(0, pools_.page_count)) {
  std::ranges::reverse(pages_);
}

std::vector<size_t> Probe::planned_bytes() const {
  std::vector<size_t> bytes;
  for (const Placement& placement : placements_) bytes.push_back(placement.reserved_bytes);
  return bytes;
}

void Probe::read_logits(size_t rows, std::vector<float>& logits) {
  logits.resize(logits.size() + rows * width());
  model_.read_logits(std::span(logits).last(rows * width()));
}

std::vector<float> Probe::by_prefill(std::span<const Token> tokens, int chunk_rows) {
  const int size = static_cast<int>(tokens.size());
  model_.slot_state(slot, 0).clear();
  for (int first = 0; first < size; first += chunk_rows) {
    Rows chunk;
    for (int index = first; index < std::min(size, first + chunk_rows); ++index)
      chunk.add(tokens[index], chunk.size() - 1, index);
    const Run run{.slot = slot,
                  .row_count = chunk.size(),
                  .length = first,
                  .pages = pages_,
                  .state_target = pools_.prefill_cell() + first};
    model_.run_trunk({.kind = StepKind::prefill, .runs = {&run, 1}, .rows = chunk.rows}, chunk.inputs);
  }
  std::vector<float> logits;
  for (int first = 0; first < size; first += max_decode_rows) {
    const std::vector<int32_t> cells = run_of(pools_.prefill_cell() + first, std::min(max_decode_rows, size - first));
    model_.run_trunk({.outputs = cells}, {});
    read_logits(cells.size(), logits);
  }
  return logits;
}

std::vector<float> Probe::by_steps(std::span<const Token> tokens, int tokens_per_step) {
  const int size = static_cast<int>(tokens.size());
  model_.slot_state(slot, 0).clear();
  std::vector<float> logits;
  std::vector<uint8_t> accepted;
  for (int first = 0; first < size; first += tokens_per_step) {
    Rows tree;
    std::vector<uint8_t> path;
    std::vector<int32_t> outputs;
    for (int index = first; index < std::min(size, first + tokens_per_step); ++index) {
      const int parent = tree.size() - 1;
      if (index > first) tree.add(tokens[index] ^ 1, parent, index);
      path.push_back(tree.size());
      outputs.push_back(pools_.slot_cell(slot) + tree.size());
      tree.add(tokens[index], parent, index);
    }
    const Run run{.slot = slot,
                  .row_count = tree.size(),
                  .length = first,
                  .pages = pages_,
                  .accepted = accepted,
                  .state_target = pools_.slot_cell(slot)};
    model_.run_trunk({.runs = {&run, 1}, .rows = tree.rows, .outputs = outputs}, tree.inputs);
    read_logits(outputs.size(), logits);
    accepted = path;
  }
  return logits;
}

std::vector<float> Probe::by_draft_head(std::span<const Token> tokens) {
  const int size = static_cast<int>(tokens.size());
  by_prefill(tokens, size);
  std::vector<float> logits;
  for (int first = 0; first < size - 1; first += max_tree_rows) {
    Rows chain;
    for (int index = first; index < std::min(size - 1, first + max_tree_rows); ++index) {
      chain.add(tokens[index + 1], chain.size() - 1, index, pools_.prefill_cell() + index);
    }
    const Run run{.slot = slot,
                  .row_count = chain.size(),
                  .length = first,
                  .pages = pages_,
                  .state_target = pools_.slot_cell(slot)};
    const std::vector<int32_t> outputs = run_of(run.state_target, chain.size());
    model_.run_draft({.runs = {&run, 1}, .rows = chain.rows, .outputs = outputs}, chain.inputs);
    read_logits(outputs.size(), logits);
  }
  return logits;
}

}  // namespace pergola::testing
