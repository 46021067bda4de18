#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "engine/plan.h"
#include "model/pools.h"

namespace pergola {

// Devices in the order in which a token passes through them.
struct Lineup {
  std::vector<DeviceProfile> devices;
  std::vector<int> layer_counts;      // For each device; 0 where the planner may choose.
  bool offloads_experts = false;      // The first device has its layers' experts, and the others all the rest.
  bool splits_tensors = false;        // Every device has a part of each layer.
  std::vector<double> tensor_shares;  // Empty where the planner may choose.
  bool streams_weights = false;       // The GPUs fetch the first device's feed-forward blocks for long prompts.
  // If not 0, the routed experts are in host memory, and each GPU keeps up to so many for each of its layers.
  int cached_experts = 0;
  size_t pinnable_bytes = 0;  // The host memory that those may take.
};

// The greatest value up to `most` that passes, or 0.
template <typename Test>
int greatest(int most, const Test& passes) {
  int low = 0;
  for (int high = most, next = most; low < high; next = (low + high + 1) / 2) {
    if (passes(next)) {
      low = next;
    } else {
      high = next - 1;
    }
  }
  return low;
}

double streaming_seconds(const DeviceProfile& device, size_t bytes);

// Logical devices on one chip take turns.
bool share_chip(const DeviceProfile& one, const DeviceProfile& other);

// What a prompt's chunk gains and loses where GPUs fetch offloaded weights.
struct StreamingCost {
  size_t bytes = 0;
  double chunk_seconds = 0;  // On the links.
  double saved_row_seconds = 0;
};

// Divides a model's layers among devices, and predicts their speed.
class Splitter {
 public:
  explicit Splitter(const ModelFiles& files) : files_(files), config_(files.trunk->config()) {}

  const ModelConfig& config() const { return config_; }
  int layer_count() const { return static_cast<int>(config_.layers.size()); }

  // The fastest division in which every device has a layer and none is overfull; empty if there is none.
  std::vector<StagePlan> split(const Lineup& lineup, PoolShape pools);
  StagePlan stage(const DeviceProfile& device, const LayerRange& layers, const PoolShape& pools);

  // For one token with a short context.
  size_t decode_bytes(const StagePlan& stage, const PoolShape& pools);
  double decode_seconds(const StagePlan& stage, const PoolShape& pools);
  double prefill_flops(const StagePlan& stage, const PoolShape& pools);
  double prefill_seconds(const DeviceProfile& device, double flops) const;
  double prefill_seconds(std::span<const StagePlan> stages, const PoolShape& pools);
  StreamingCost streaming_cost(std::span<const StagePlan> stages);
  // Of the experts behind a stage's cache.
  size_t pinned_expert_bytes(const StagePlan& stage);
  // What a layer's short kernels add to a decode step.
  double layer_seconds() const;

  const ModelCost& cost(DeviceKind kind, const std::optional<Shard>& shard);

 private:
  struct Measured {
    DeviceKind kind;
    std::optional<Shard> shard;
    ModelCost cost;
  };

  // Among the lineup's devices from `first_device` on.
  std::vector<StagePlan> split_layers(const Lineup& lineup, size_t first_device, const PoolShape& pools);
  std::vector<StagePlan> split_experts(const Lineup& lineup, PoolShape pools);
  std::vector<StagePlan> split_with_caches(const Lineup& lineup, const PoolShape& pools);
  // For fetching those of all its experts that are not in its cache.
  double miss_seconds(const StagePlan& stage);

  const ModelFiles& files_;
  const ModelConfig& config_;
  std::deque<Measured> costs_;
};

}  // namespace pergola
