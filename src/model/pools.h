#pragma once

#include <cstddef>
#include <optional>

#include "backend/backend.h"
#include "model/weights.h"

namespace pergola {

// A cell holds one token's final hidden state, from which the head gives logits and the MTP layer drafts.
inline constexpr int cells_per_slot = 5 * max_tree_rows;

// All that a model keeps beside its weights. Every stage has the same counts, and holds its layers' part of each page
// and each state.
struct PoolShape {
  int page_count = 0;
  int slot_count = 0;
  int snapshot_count = 0;  // Recurrent states beyond the slots', which cannot run.
  int prefill_rows = 0;
  int context = 0;
  KvFormat kv_format;
  bool mtp = false;
  int offloaded_layers = 0;  // The first so many have their experts in a stage of their own.
  int streaming_rows = 0;    // A prefill of so many rows or more runs each stage's `streamed` blocks there.

  constexpr int slot_cell(int slot) const { return slot * cells_per_slot; }
  constexpr int snapshot_cell(int snapshot) const { return slot_cell(slot_count) + snapshot; }
  constexpr int prefill_cell() const { return snapshot_cell(snapshot_count); }
  constexpr int cell_count() const { return prefill_cell() + prefill_rows; }
};

struct LayerRange {
  int first = 0;
  int count = 0;
  bool experts_only = false;  // The stage that has the offloaded experts, and nothing else.
  // Stages may meet in the middle of a layer, which counts for the one that has its mixer.
  bool starts_early = false;
  bool ends_early = false;
  std::optional<Shard> shard;  // In tensor parallelism, where every stage has a part of all layers.
  // Layers whose feed-forward blocks another stage has, and which this one fetches from host memory for long prefills.
  Interval streamed;
  ExpertCacheShape expert_cache;  // If it has slots, the routed experts of the stage's layers are in host memory.

  constexpr bool has_heads_of(Mixer mixer) const { return !experts_only && (!shard || shard->has_heads_of(mixer)); }
  constexpr bool has_mixer(int layer) const { return !experts_only && layer >= first && layer < first + count; }
  constexpr bool streams(int layer) const { return layer >= streamed.first && layer < streamed.first + streamed.count; }
  constexpr bool has_feed_forward(int layer, const PoolShape& pools) const {
    return layer >= first - (starts_early ? 1 : 0) && layer < first + count - (ends_early ? 1 : 0) &&
           experts_only == (layer < pools.offloaded_layers);
  }
};

// The sizes of one stage's records. The MTP layer's keys and values come last in a page.
struct StageLayout {
  StageLayout(const ModelConfig& model, const LayerRange& layers, const PoolShape& pools);

  ModelConfig config;  // Of the stage's part of the trunk.
  bool has_head;
  bool has_draft;
  int attention_layers;  // Of the trunk.
  int delta_layers;
  size_t layer_page_bytes;
  size_t draft_page_bytes;
  size_t layer_state_bytes;
  size_t layer_log_bytes;
  size_t cell_bytes;
  size_t part_bytes;  // Of a shard's part of one reduction. It has two, which take turns.
  ExpertCacheShape expert_cache;

  size_t page_bytes() const { return layer_page_bytes * attention_layers + draft_page_bytes; }
  size_t state_bytes() const { return layer_state_bytes * delta_layers; }
  size_t log_bytes() const { return layer_log_bytes * delta_layers; }
};

// Exactly what a stage takes from its device.
struct StageBytes {
  size_t weights = 0;
  size_t drafts = 0;
  size_t cache = 0;
  size_t states = 0;
  size_t scratch = 0;

  size_t total() const { return weights + drafts + cache + states + scratch; }
};

// The vision tower runs where the head is.
WorkspaceShape workspace_shape(const ModelConfig& config, const StageLayout& layout, const PoolShape& pools,
                               int token_count, size_t tower_bytes);

// Of the stage's layers, without the head. `cost` must have been measured for the stage's kind of device and shard.
WeightCost layer_cost(const ModelCost& cost, const LayerRange& layers, const PoolShape& pools);

// A cache that holds so many experts of each of the stage's layers, on average.
ExpertCacheShape expert_cache_shape(const ModelConfig& config, const ModelCost& cost, const LayerRange& layers,
                                    int kept_experts);

// Of the blocks that it streams.
WeightCost streamed_cost(const ModelCost& cost, const LayerRange& layers);

// `cost` must have been measured for `kind` and the layers' shard.
StageBytes stage_bytes(const ModelConfig& config, const ModelCost& cost, DeviceKind kind, const LayerRange& layers,
                       const PoolShape& pools);

}  // namespace pergola
