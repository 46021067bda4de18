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
};

double streaming_seconds(const DeviceProfile& device, size_t bytes);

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
  // What a layer's short kernels add to a decode step.
  double layer_seconds() const;

  const ModelCost& cost(DeviceKind kind, const std::optional<Shard>& shard);

 private:
  struct Measured {
    DeviceKind kind;
    std::optional<Shard> shard;
    ModelCost cost;
  };

  std::vector<StagePlan> split_layers(std::span<const DeviceProfile> devices, std::span<const int> layer_counts,
                                      const PoolShape& pools);

  const ModelFiles& files_;
  const ModelConfig& config_;
  std::deque<Measured> costs_;
};

}  // namespace pergola
