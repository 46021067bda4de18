#include "model/shards/shard.h"

#include <utility>
#include <vector>

#include "backend/layout.h"

namespace pergola {
namespace {

using Intervals = std::vector<Interval>;

Intervals scaled(Intervals intervals, int factor) {
  for (Interval& interval : intervals) interval = {interval.first * factor, interval.count * factor};
  return intervals;
}

// In the file's order, so that they map to the shard's key heads as all value heads do to all key heads.
Intervals value_heads(const DeltaConfig& config, Interval key_heads) {
  Intervals heads;
  for (int head = 0; head < config.value_head_count; ++head) {
    const int place = config.key_head(head) - key_heads.first;
    if (place < 0 || place >= key_heads.count) continue;
    if (heads.empty() || heads.back().first + heads.back().count != head) heads.push_back({head, 0});
    ++heads.back().count;
  }
  return heads;
}

// Queries, then keys, then values.
Intervals delta_channels(const DeltaConfig& config, Interval key_heads) {
  Intervals heads = {key_heads, {config.key_head_count + key_heads.first, key_heads.count}};
  for (const Interval& values : value_heads(config, key_heads))
    heads.push_back({2 * config.key_head_count + values.first, values.count});
  return scaled(heads, delta_head_size);
}

MatrixCut outputs(Intervals intervals) { return {MatrixSide::outputs, std::move(intervals)}; }
MatrixCut inputs(Intervals intervals) { return {MatrixSide::inputs, std::move(intervals)}; }

std::optional<MatrixCut> attention_cut(const AttentionConfig& config, Interval kv_heads, std::string_view leaf) {
  const int group_width = config.head_count / config.kv_head_count * config.head_size;
  if (leaf == "q_proj") return outputs(scaled({kv_heads}, group_width * (config.gated ? 2 : 1)));
  if (leaf == "k_proj" || leaf == "v_proj") return outputs(scaled({kv_heads}, config.head_size));
  if (leaf == "o_proj") return inputs(scaled({kv_heads}, group_width));
  return std::nullopt;
}

std::optional<MatrixCut> delta_cut(const DeltaConfig& config, Interval key_heads, std::string_view leaf) {
  const Intervals heads = value_heads(config, key_heads);
  if (leaf == "in_proj_qkv") return outputs(delta_channels(config, key_heads));
  if (leaf == "conv1d") return outputs(scaled(delta_channels(config, key_heads), convolution_taps));
  if (leaf == "in_proj_z") return outputs(scaled(heads, delta_head_size));
  if (leaf == "in_proj_a" || leaf == "in_proj_b" || leaf == "decay" || leaf == "dt_bias") return outputs(heads);
  if (leaf == "out_proj") return inputs(scaled(heads, delta_head_size));
  return std::nullopt;
}

std::optional<MatrixCut> feed_forward_cut(Interval width, std::string_view leaf) {
  if (leaf == "gate_proj" || leaf == "up_proj") return outputs({width});
  if (leaf == "down_proj") return inputs({width});
  return std::nullopt;
}

}  // namespace

Shard whole_shard(const ModelConfig& config) {
  return {.kv_heads = {0, config.attention.kv_head_count},
          .key_heads = {0, config.delta.key_head_count},
          .width = {0, config.experts.count > 0 ? config.experts.width : config.feed_forward_size},
          .shared_width = {0, config.experts.shared_width},
          .has_head = true};
}

ModelConfig shard_config(const ModelConfig& config, const Shard& shard) {
  ModelConfig part = config;
  part.attention.kv_head_count = shard.kv_heads.count;
  part.attention.head_count = config.attention.head_count / config.attention.kv_head_count * shard.kv_heads.count;
  if (config.delta.key_head_count > 0) {
    part.delta.key_head_count = shard.key_heads.count;
    part.delta.value_head_count = config.delta.value_head_count / config.delta.key_head_count * shard.key_heads.count;
  }
  (config.experts.count > 0 ? part.experts.width : part.feed_forward_size) = shard.width.count;
  part.experts.shared_width = shard.shared_width.count;
  return part;
}

std::optional<TensorCut> find_cut(const ModelConfig& config, const Shard& shard, std::string_view name) {
  const std::string_view leaf = name.substr(name.rfind('.') + 1);
  const auto is_under = [name](std::string_view folder) { return name.find(folder) != std::string_view::npos; };
  const auto of_part = [](ShardPart part, std::optional<MatrixCut> cut) {
    return cut ? std::optional(TensorCut{part, std::move(*cut)}) : std::nullopt;
  };
  if (is_under(".self_attn.")) return of_part(&Shard::kv_heads, attention_cut(config.attention, shard.kv_heads, leaf));
  if (is_under(".linear_attn.")) return of_part(&Shard::key_heads, delta_cut(config.delta, shard.key_heads, leaf));
  const ShardPart part = is_under(".shared_expert.") ? &Shard::shared_width : &Shard::width;
  return of_part(part, feed_forward_cut(shard.*part, leaf));
}

}  // namespace pergola
