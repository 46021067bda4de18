#include "model/pools.h"

#include <algorithm>

#include "backend/footprint.h"

namespace pergola {
namespace {

int count_mixers(const ModelConfig& config, const LayerRange& layers, Mixer kind) {
  if (!layers.has_heads_of(kind)) return 0;
  return static_cast<int>(std::ranges::count(std::span(config.layers).subspan(layers.first, layers.count), kind));
}

std::span<const WeightCost> streamed_blocks(const ModelCost& cost, const LayerRange& layers) {
  return std::span(cost.feed_forwards).subspan(layers.streamed.first, layers.streamed.count);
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
      cell_bytes(has_head ? sizeof(float) * config.hidden_size : 0),
      part_bytes(layers.shard ? sizeof(uint16_t) * config.hidden_size * std::max(pools.prefill_rows, max_decode_rows)
                              : 0),
      expert_cache(layers.expert_cache) {}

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
          .tower_bytes = layout.has_head ? tower_bytes : 0,
          .expert_cache = layout.expert_cache};
}

WeightCost layer_cost(const ModelCost& cost, const LayerRange& layers, const PoolShape& pools) {
  WeightCost sum;
  for (int layer = 0; layer < std::ssize(cost.mixers); ++layer) {
    if (layers.has_mixer(layer)) sum += cost.mixers[layer];
    if (layers.has_feed_forward(layer, pools)) sum += cost.feed_forwards[layer];
  }
  return sum;
}

ExpertCacheShape expert_cache_shape(const ModelConfig& config, const ModelCost& cost, const LayerRange& layers,
                                    int kept_experts) {
  ExpertCacheShape shape;
  for (int layer = 0; layer < std::ssize(cost.feed_forwards); ++layer) {
    if (!layers.has_feed_forward(layer, {})) continue;
    shape.slot_count += kept_experts;
    shape.slot_bytes = std::max(shape.slot_bytes, cost.feed_forwards[layer].caching.expert_bytes);
  }
  if (shape.slot_bytes == 0 || kept_experts == 0) return {};
  // A step may choose all experts of a layer.
  shape.slot_count = std::max(shape.slot_count, config.experts.count);
  return shape;
}

WeightCost streamed_cost(const ModelCost& cost, const LayerRange& layers) {
  WeightCost sum;
  for (const WeightCost& block : streamed_blocks(cost, layers)) sum += block;
  return sum;
}

StageBytes stage_bytes(const ModelConfig& config, const ModelCost& cost, DeviceKind kind, const LayerRange& layers,
                       const PoolShape& pools) {
  const StageLayout layout(config, layers, pools);
  const auto array = [](size_t bytes, int count) { return round_up(bytes * count, allocation_alignment); };
  const size_t draft_cache = layout.draft_page_bytes * pools.page_count;
  size_t dock_bytes = 0;
  for (const WeightCost& block : streamed_blocks(cost, layers)) dock_bytes = std::max(dock_bytes, block.bytes);
  const WeightCost own = layer_cost(cost, layers, pools);
  const size_t slot_bytes = layers.expert_cache.slot_count * layers.expert_cache.slot_bytes;
  // The expert cache is part of the workspace, but its slots are shown as weights.
  return {.weights = own.bytes - (slot_bytes > 0 ? own.caching.saved_bytes : 0) + slot_bytes +
                     (layout.has_head ? cost.head.bytes : 0),
          .drafts = layout.has_draft ? cost.draft.bytes + draft_cache : 0,
          .cache = array(layout.page_bytes(), pools.page_count) - draft_cache,
          .states = array(layout.state_bytes(), pools.slot_count + pools.snapshot_count) +
                    array(layout.log_bytes(), pools.slot_count),
          .scratch = footprint(kind, workspace_shape(config, layout, pools, config.vocabulary_size, cost.tower_bytes)) +
                     array(layout.cell_bytes, pools.cell_count()) + array(layout.part_bytes, 2) + dock_bytes -
                     slot_bytes};
}

}  // namespace pergola
