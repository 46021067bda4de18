#include "model/pools.h"

#include <algorithm>

#include "backend/footprint.h"

namespace pergola {
namespace {

int count_mixers(const ModelConfig& config, const LayerRange& layers, Mixer kind) {
  if (!layers.has_heads_of(kind)) return 0;
  return static_cast<int>(std::ranges::count(std::span(config.layers).subspan(layers.first, layers.count), kind));
}

}  // namespace

StageLayout::StageLayout(const ModelConfig& model, const LayerRange& layers, const PoolShape& pools)
    : config(layers.shard ? shard_config(model, *layers.shard) : model),
      has_head(layers.shard ? layers.shard->has_head
                            : !layers.experts_only && layers.first + layers.count == std::ssize(config.layers)),
      has_draft(has_head && pools.mtp),
      attention_layers(count_mixers(config, layers, Mixer::attention)),
      delta_layers(count_mixers(config, layers, Mixer::delta)),
      layer_page_bytes(kv_page_bytes(config.attention, pools.kv_format)),
      draft_page_bytes(has_draft ? kv_page_bytes(model.attention, pools.kv_format) : 0),
      layer_state_bytes(delta_state_bytes * config.delta.value_head_count),
      layer_log_bytes(delta_log_bytes * config.delta.value_head_count),
      cell_bytes(has_head ? sizeof(float) * config.hidden_size : 0) {}

WorkspaceShape workspace_shape(const ModelConfig& config, const StageLayout& layout, const PoolShape& pools,
                               int token_count, size_t tower_bytes) {
  // The MTP layer is never cut, and has no DeltaNet.
  ModelConfig widest = layout.has_draft ? config : layout.config;
  widest.delta = layout.config.delta;
  return {.config = widest,
          .token_count = token_count,
          .prefill_rows = pools.prefill_rows,
          .slot_count = pools.slot_count,
          .context = pools.context,
          .kv_format = pools.kv_format,
          .has_head = layout.has_head,
          .tower_bytes = layout.has_head ? tower_bytes : 0};
}

WeightCost layer_cost(const ModelCost& cost, const LayerRange& layers, const PoolShape& pools) {
  WeightCost sum;
  for (int layer = 0; layer < std::ssize(cost.mixers); ++layer) {
    if (layers.has_mixer(layer)) sum += cost.mixers[layer];
    if (layers.has_feed_forward(layer, pools)) sum += cost.feed_forwards[layer];
  }
  return sum;
}

StageBytes stage_bytes(const ModelConfig& config, const ModelCost& cost, DeviceKind kind, const LayerRange& layers,
                       const PoolShape& pools) {
  const StageLayout layout(config, layers, pools);
  const auto array = [](size_t bytes, int count) { return round_up(bytes * count, allocation_alignment); };
  const size_t draft_cache = layout.draft_page_bytes * pools.page_count;
  return {.weights = layer_cost(cost, layers, pools).bytes + (layout.has_head ? cost.head.bytes : 0),
          .drafts = layout.has_draft ? cost.draft.bytes + draft_cache : 0,
          .cache = array(layout.page_bytes(), pools.page_count) - draft_cache,
          .states = array(layout.state_bytes(), pools.slot_count + pools.snapshot_count) +
                    array(layout.log_bytes(), pools.slot_count),
          .scratch = footprint(kind, workspace_shape(config, layout, pools, config.vocabulary_size, cost.tower_bytes)) +
                     array(layout.cell_bytes, pools.cell_count())};
}

}  // namespace pergola
