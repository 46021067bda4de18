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
constexpr double cache_layer_seconds = 10e-6;
// Among devices of like speed an even split is best, because they then read prompts side by side.
constexpr double unevenness_cost = 0.1;

}  // namespace

double streaming_seconds(const DeviceProfile& device, size_t bytes) {
  return static_cast<double>(bytes) / (device.bytes_per_second * streaming_share);
}

bool share_chip(const DeviceProfile& one, const DeviceProfile& other) {
  return one.kind == other.kind && one.index == other.index;
}

const ModelCost& Splitter::cost(DeviceKind kind, const std::optional<Shard>& shard) {
  for (const Measured& measured : costs_) {
    if (measured.kind == kind && measured.shard == shard) return measured.cost;
  }
  return costs_.emplace_back(Measured{kind, shard, measure_weights(files_, kind, shard)}).cost;
}

StagePlan Splitter::stage(const DeviceProfile& device, const LayerRange& layers, const PoolShape& pools) {
  const StageBytes bytes = stage_bytes(config_, cost(device.kind, layers.shard), device.kind, layers, pools);
  return {
      device,          layers.first,       layers.count,        bytes.weights,       bytes.drafts,      bytes.cache,
      bytes.states,    bytes.scratch,      layers.experts_only, layers.starts_early, layers.ends_early, layers.shard,
      layers.streamed, layers.expert_cache};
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

size_t Splitter::pinned_expert_bytes(const StagePlan& stage) {
  if (stage.expert_cache.slot_count == 0) return 0;
  return config_.experts.count *
         layer_cost(cost(stage.device.kind, std::nullopt), stage.layers(), {}).caching.expert_bytes;
}

// This takes all experts to be equally likely. Text that favours some misses less.
double Splitter::miss_seconds(const StagePlan& stage) {
  if (stage.expert_cache.slot_count == 0) return 0;
  const double kept_share =
      std::min(1.0 * stage.expert_cache.slot_count / (stage.layer_count * config_.experts.count), 1.0);
  return (1 - kept_share) * static_cast<double>(pinned_expert_bytes(stage)) / stage.device.link_bytes_per_second;
}

double Splitter::decode_seconds(const StagePlan& stage, const PoolShape& pools) {
  const double fetching = stage.expert_cache.slot_count == 0
                              ? 0
                              : miss_seconds(stage) * config_.experts.chosen / config_.experts.count +
                                    stage.layer_count * cache_layer_seconds;
  return fetching + streaming_seconds(stage.device, decode_bytes(stage, pools)) + stage.layer_count * layer_seconds() +
         stage_seconds * (stage.experts_only ? 2 * stage.layer_count : 1);
}

double Splitter::prefill_flops(const StagePlan& stage, const PoolShape& pools) {
  return 2 * layer_cost(cost(stage.device.kind, stage.shard), stage.layers(), pools).multiplications;
}

double Splitter::prefill_seconds(const DeviceProfile& device, double flops) const {
  // Each expert gets few rows, on which tensor cores are less busy.
  return flops / (device.prefill_flops * (config_.experts.count > 0 && device.kind == DeviceKind::cuda ? 0.3 : 1));
}

StreamingCost Splitter::streaming_cost(std::span<const StagePlan> stages) {
  StreamingCost total;
  for (const StagePlan& stage : stages) {
    if (stage.streamed.count == 0) continue;
    const WeightCost blocks = streamed_cost(cost(stage.device.kind, std::nullopt), stage.layers());
    total.bytes += blocks.bytes;
    total.chunk_seconds += static_cast<double>(blocks.bytes) / stage.device.link_bytes_per_second;
    total.saved_row_seconds += prefill_seconds(stages.front().device, 2 * blocks.multiplications) -
                               prefill_seconds(stage.device, 2 * blocks.multiplications);
  }
  return total;
}

double Splitter::prefill_seconds(std::span<const StagePlan> stages, const PoolShape& pools) {
  const StreamingCost streaming = streaming_cost(stages);
  // Stages work on successive chunks at once, unless a chunk passes back and forth between them.
  const bool take_turns = stages.front().experts_only || streaming.bytes > 0;
  double longest = 0;
  for (const StagePlan& stage : stages) {
    double seconds = 0;
    for (const StagePlan& other : stages) {
      if (take_turns || share_chip(stage.device, other.device))
        seconds +=
            prefill_seconds(other.device, prefill_flops(other, pools)) + miss_seconds(other) / pools.prefill_rows;
    }
    longest = std::max(longest, seconds);
  }
  return longest + std::min(streaming.chunk_seconds / pools.prefill_rows - streaming.saved_row_seconds, 0.0);
}

std::vector<StagePlan> Splitter::split(const Lineup& lineup, PoolShape pools) {
  pools.offloaded_layers = 0;
  if (lineup.cached_experts > 0) return split_with_caches(lineup, pools);
  std::vector<StagePlan> stages =
      lineup.offloads_experts ? split_experts(lineup, pools) : split_layers(lineup, 0, pools);
  // The GPUs' copy of the weights shares the host's memory with the CPU's.
  if (stages.empty() ||
      stages.front().total_bytes() + streaming_cost(stages).bytes > stages.front().device.memory_bytes)
    return {};
  return stages;
}

std::vector<StagePlan> Splitter::split_experts(const Lineup& lineup, PoolShape pools) {
  const auto split_rest = [&](int offloaded) {
    pools.offloaded_layers = offloaded;
    return split_layers(lineup, 1, pools);
  };
  int offloaded = lineup.layer_counts.front();
  if (offloaded == 0) {
    const auto counts = std::views::iota(1, layer_count());
    offloaded = 1 + static_cast<int>(
                        std::ranges::partition_point(counts, [&](int count) { return split_rest(count).empty(); }) -
                        counts.begin());
  }
  std::vector<StagePlan> stages = split_rest(offloaded);
  if (!stages.empty()) stages.insert(stages.begin(), stage(lineup.devices.front(), {0, offloaded, true}, pools));
  return stages;
}

std::vector<StagePlan> Splitter::split_with_caches(const Lineup& lineup, const PoolShape& pools) {
  Lineup trial = lineup;
  const auto split_keeping = [&](int count) {
    trial.cached_experts = count;
    return split_layers(trial, 0, pools);
  };
  const int kept = greatest(std::min(lineup.cached_experts, config_.experts.count),
                            [&](int count) { return !split_keeping(count).empty(); });
  if (kept == 0) return {};
  std::vector<StagePlan> stages = split_keeping(kept);
  size_t pinned_bytes = 0;
  for (const StagePlan& stage : stages) pinned_bytes += pinned_expert_bytes(stage);
  if (pinned_bytes > lineup.pinnable_bytes) stages.clear();
  return stages;
}

std::vector<StagePlan> Splitter::split_layers(const Lineup& lineup, size_t first_device, const PoolShape& pools) {
  const std::span devices = std::span(lineup.devices).subspan(first_device);
  const std::span layer_counts = std::span(lineup.layer_counts).subspan(first_device);
  // Experts go to the device that has the rest of their layer, and the CPU's whole layers to the device after it.
  const auto streamed = [&](size_t index, int first_block, int end_block) -> Interval {
    if (!lineup.streams_weights) return {};
    if (pools.offloaded_layers == 0) return {0, index == 1 ? first_block / 2 : 0};
    return {first_block / 2, std::max(std::min(end_block / 2, pools.offloaded_layers) - first_block / 2, 0)};
  };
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
        LayerRange layers{.first = (first + 1) / 2,
                          .count = (end + 1) / 2 - (first + 1) / 2,
                          .starts_early = first % 2 == 1,
                          .ends_early = end % 2 == 1,
                          .streamed = streamed(index, first, end)};
        if (layers.count == 0 || (layer_counts[index] > 0 && end - first != 2 * layer_counts[index])) continue;
        if (lineup.cached_experts > 0)
          layers.expert_cache =
              expert_cache_shape(config_, cost(device.kind, std::nullopt), layers, lineup.cached_experts);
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
