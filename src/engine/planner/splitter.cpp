#include "engine/planner/splitter.h"

#include <algorithm>
#include <limits>

namespace pergola {
namespace {

// A GPU's step is its bytes at this share of the nominal bandwidth, and a fixed time for each layer's short kernels.
constexpr double streaming_share = 0.88;
constexpr double dense_layer_seconds = 14e-6;
constexpr double mixture_layer_seconds = 24e-6;
constexpr double stage_seconds = 30e-6;
// Among devices of like speed an even split is best, because they then read prompts side by side.
constexpr double unevenness_cost = 0.1;

}  // namespace

const ModelCost& Splitter::cost(DeviceKind kind) {
  std::optional<ModelCost>& cost = costs_[static_cast<size_t>(kind)];
  if (!cost) cost = measure_weights(files_, kind);
  return *cost;
}

StagePlan Splitter::stage(const DeviceProfile& device, LayerRange layers, const PoolShape& pools) {
  const StageBytes bytes = stage_bytes(config_, cost(device.kind), device.kind, layers, pools);
  return {device, layers.first, layers.count, bytes.weights, bytes.drafts, bytes.cache, bytes.states, bytes.scratch};
}

size_t Splitter::decode_bytes(const StagePlan& stage) {
  const ModelCost& model = cost(stage.device.kind);
  const StageLayout layout(config_, {stage.first_layer, stage.layer_count}, {});
  // The recurrent state is read and written.
  return model.of_layers(stage.first_layer, stage.layer_count).read_bytes +
         (layout.has_head ? model.head.read_bytes : 0) + 2 * layout.state_bytes();
}

double Splitter::decode_seconds(const StagePlan& stage) {
  const double layer_seconds = config_.experts.count > 0 ? mixture_layer_seconds : dense_layer_seconds;
  return static_cast<double>(decode_bytes(stage)) / (stage.device.bytes_per_second * streaming_share) +
         stage.layer_count * layer_seconds + stage_seconds;
}

double Splitter::prefill_flops(const StagePlan& stage) {
  return 2 * cost(stage.device.kind).of_layers(stage.first_layer, stage.layer_count).multiplications;
}

std::vector<StagePlan> Splitter::split(const Lineup& lineup, const PoolShape& pools) {
  struct Partial {
    double cost = std::numeric_limits<double>::infinity();
    std::vector<StagePlan> stages;
  };
  // The best way for the devices so far to hold each number of layers.
  std::vector<Partial> best(layer_count() + 1);
  best[0].cost = 0;
  for (size_t index = 0; index < lineup.devices.size(); ++index) {
    const DeviceProfile& device = lineup.devices[index];
    const bool is_last = index + 1 == lineup.devices.size();
    std::vector<Partial> next(best.size());
    for (int first = 0; first < layer_count(); ++first) {
      if (index > 0 ? best[first].stages.empty() : first > 0) continue;
      for (int end = is_last ? layer_count() : first + 1; end <= layer_count() - (is_last ? 0 : 1); ++end) {
        if (lineup.layer_counts[index] > 0 && end - first != lineup.layer_counts[index]) continue;
        const StagePlan added = stage(device, {first, end - first}, pools);
        if (added.total_bytes() > device.memory_bytes) break;
        const double total =
            best[first].cost + decode_seconds(added) * (1 + unevenness_cost * added.layer_count / layer_count());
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
