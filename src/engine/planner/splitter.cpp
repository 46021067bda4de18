#include "engine/planner/splitter.h"

#include <algorithm>
#include <limits>
#include <ranges>

namespace pergola {
namespace {

// A GPU's step is its bytes at this share of the nominal bandwidth, and a fixed time for each layer's short kernels.
constexpr double streaming_share = 0.88;
constexpr double dense_layer_seconds = 20.5e-6;
constexpr double mixture_layer_seconds = 29e-6;
constexpr double stage_seconds = 30e-6;
// Among devices of like speed an even split is best, because they then read prompts side by side.
constexpr double unevenness_cost = 0.1;

}  // namespace

double streaming_seconds(const DeviceProfile& device, size_t bytes) {
  return static_cast<double>(bytes) / (device.bytes_per_second * streaming_share);
}

const ModelCost& Splitter::cost(DeviceKind kind, const std::optional<Shard>& shard) {
  for (const Measured& measured : costs_) {
    if (measured.kind == kind && measured.shard == shard) return measured.cost;
  }
  return costs_.emplace_back(Measured{kind, shard, measure_weights(files_, kind, shard)}).cost;
}

StagePlan Splitter::stage(const DeviceProfile& device, const LayerRange& layers, const PoolShape& pools) {
  const StageBytes bytes = stage_bytes(config_, cost(device.kind, layers.shard), device.kind, layers, pools);
  return {device,       layers.first,  layers.count,        bytes.weights,       bytes.drafts,      bytes.cache,
          bytes.states, bytes.scratch, layers.experts_only, layers.starts_early, layers.ends_early, layers.shard};
}

size_t Splitter::decode_bytes(const StagePlan& stage, const PoolShape& pools) {
  const ModelCost& model = cost(stage.device.kind, stage.shard);
  const StageLayout layout(config_, stage.layers(), pools);
  // The recurrent state is read and written.
  return layer_cost(model, stage.layers(), pools).read_bytes + (layout.has_head ? model.head.read_bytes : 0) +
         2 * layout.state_bytes();
}

double Splitter::layer_seconds() const {
  return config_.experts.count > 0 ? mixture_layer_seconds : dense_layer_seconds;
}

double Splitter::decode_seconds(const StagePlan& stage, const PoolShape& pools) {
  return streaming_seconds(stage.device, decode_bytes(stage, pools)) + stage.layer_count * layer_seconds() +
         stage_seconds * (stage.experts_only ? 2 * stage.layer_count : 1);
}

double Splitter::prefill_flops(const StagePlan& stage, const PoolShape& pools) {
  return 2 * layer_cost(cost(stage.device.kind, stage.shard), stage.layers(), pools).multiplications;
}

double Splitter::prefill_seconds(const DeviceProfile& device, double flops) const {
  // Each expert gets few rows, on which tensor cores are less busy.
  return flops / (device.prefill_flops * (config_.experts.count > 0 ? 0.3 : 1));
}

std::vector<StagePlan> Splitter::split(const Lineup& lineup, PoolShape pools) {
  pools.offloaded_layers = 0;
  if (!lineup.offloads_experts) return split_layers(lineup.devices, lineup.layer_counts, pools);
  const auto split_rest = [&](int offloaded) {
    pools.offloaded_layers = offloaded;
    return split_layers(std::span(lineup.devices).subspan(1), std::span(lineup.layer_counts).subspan(1), pools);
  };
  int offloaded = lineup.layer_counts.front();
  if (offloaded == 0) {
    const auto counts = std::views::iota(1, layer_count());
    offloaded = 1 + static_cast<int>(
                        std::ranges::partition_point(counts, [&](int count) { return split_rest(count).empty(); }) -
                        counts.begin());
  }
  std::vector<StagePlan> stages = split_rest(offloaded);
  const StagePlan experts = stage(lineup.devices.front(), {0, offloaded, true}, pools);
  if (stages.empty() || experts.total_bytes() > experts.device.memory_bytes) return {};
  stages.insert(stages.begin(), experts);
  return stages;
}

std::vector<StagePlan> Splitter::split_layers(std::span<const DeviceProfile> devices, std::span<const int> layer_counts,
                                              const PoolShape& pools) {
  struct Partial {
    double cost = std::numeric_limits<double>::infinity();
    std::vector<StagePlan> stages;
  };
  // The best way for the devices so far to hold each number of blocks, which are halves of layers.
  const int block_count = 2 * layer_count();
  std::vector<Partial> best(block_count + 1);
  best[0].cost = 0;
  for (size_t index = 0; index < devices.size(); ++index) {
    const DeviceProfile& device = devices[index];
    const bool is_last = index + 1 == devices.size();
    std::vector<Partial> next(best.size());
    for (int first = 0; first < block_count; ++first) {
      if (index > 0 ? best[first].stages.empty() : first > 0) continue;
      for (int end = is_last ? block_count : first + 1; end <= block_count - (is_last ? 0 : 2); ++end) {
        const LayerRange layers{(first + 1) / 2, (end + 1) / 2 - (first + 1) / 2, false, first % 2 == 1, end % 2 == 1};
        if (layers.count == 0 || (layer_counts[index] > 0 && end - first != 2 * layer_counts[index])) continue;
        const StagePlan added = stage(device, layers, pools);
        if (added.total_bytes() > device.memory_bytes) break;
        const double total =
            best[first].cost + decode_seconds(added, pools) * (1 + unevenness_cost * added.layer_count / layer_count());
        if (total >= next[end].cost) continue;
        next[end] = {total, best[first].stages};
        next[end].stages.push_back(added);
      }
    }
    best = std::move(next);
  }
  return best.back().stages;
}

}  // namespace pergola
