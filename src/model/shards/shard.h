#pragma once

#include <optional>
#include <string_view>

#include "formats/matrix_cut.h"
#include "formats/model_config.h"

namespace pergola {

// One device's part of every layer, in tensor parallelism. A device may have none of a mixer's heads.
struct Shard {
  Interval kv_heads;      // With the query heads that read them.
  Interval key_heads;     // DeltaNet's, with the value heads that read them.
  Interval width;         // Of the feed-forward block, or of each routed expert.
  Interval shared_width;  // Of the shared expert.
  bool has_head = false;  // The head and the MTP layer, which are not cut.

  constexpr bool has_heads_of(Mixer mixer) const {
    return (mixer == Mixer::attention ? kv_heads : key_heads).count > 0;
  }
  bool operator==(const Shard&) const = default;
};

using ShardPart = Interval Shard::*;

Shard whole_shard(const ModelConfig& config);

// The shape of a model that has only the shard's heads and widths.
ModelConfig shard_config(const ModelConfig& config, const Shard& shard);

struct TensorCut {
  ShardPart part = nullptr;
  MatrixCut cut;  // A vector's entries count as outputs.
};

// What a shard keeps of the trunk's tensor of this canonical name; nothing for a tensor that every device has whole.
std::optional<TensorCut> find_cut(const ModelConfig& config, const Shard& shard, std::string_view name);

}  // namespace pergola
