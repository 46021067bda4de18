#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "engine/plan.h"
#include "model/pools.h"

namespace pergola {

// Devices in the order in which a token passes through them.
struct Lineup {
  std::vector<DeviceProfile> devices;
  std::vector<int> layer_counts;  // For each device; 0 where the planner may choose.
  bool offloads_experts = false;  // The first device has its layers' experts, and the others all the rest.
};

// Divides a model's layers among devices, and predicts their speed.
class Splitter {
 public:
  explicit Splitter(const ModelFiles& files) : files_(files), config_(files.trunk->config()) {}

  const ModelConfig& config() const { return config_; }
  int layer_count() const { return static_cast<int>(config_.layers.size()); }

  // The fastest division in which every device has a layer and none is overfull; empty if there is none.
  std::vector<StagePlan> split(const Lineup& lineup, PoolShape pools);
  StagePlan stage(const DeviceProfile& device, LayerRange layers, const PoolShape& pools);

  // For one token with a short context.
  size_t decode_bytes(const StagePlan& stage, const PoolShape& pools);
  double decode_seconds(const StagePlan& stage, const PoolShape& pools);
  double prefill_flops(const StagePlan& stage, const PoolShape& pools);

 private:
  const ModelCost& cost(DeviceKind kind);
  std::vector<StagePlan> split_layers(std::span<const DeviceProfile> devices, std::span<const int> layer_counts,
                                      const PoolShape& pools);

  const ModelFiles& files_;
  const ModelConfig& config_;
  std::array<std::optional<ModelCost>, 2> costs_;  // By kind.
};

}  // namespace pergola
