#include "engine/planner/sharder.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "model/shards/divider.h"

namespace pergola {
namespace {

// An assumption, which no pair of cards has tested: two short kernels, and an event from one card to another.
constexpr double reduction_seconds = 20e-6;

// From shares by speed to shares by memory, each also with less for the device that has the head.
std::vector<std::vector<double>> likely_shares(std::span<const DeviceProfile> devices) {
  std::vector<std::vector<double>> lists;
  for (const double memory_weight : {0.0, 0.33, 0.67, 1.0}) {
    for (const double head_factor : {1.0, 0.9, 0.8, 0.7, 0.55}) {
      std::vector<double>& shares = lists.emplace_back();
      for (const DeviceProfile& device : devices) {
        shares.push_back(std::pow(device.bytes_per_second, 1 - memory_weight) *
                         std::pow(static_cast<double>(device.memory_bytes) + 1, memory_weight));
      }
      shares.back() *= head_factor;
    }
  }
  return lists;
}

double count_sharers(const StagePlan& stage, std::span<const StagePlan> stages) {
  return static_cast<double>(
      std::ranges::count_if(stages, [&](const StagePlan& other) { return share_chip(stage.device, other.device); }));
}

bool reaches(const DeviceProfile& reader, const DeviceProfile& owner) {
  return reader.kind == DeviceKind::cpu
             ? owner.kind == DeviceKind::cpu
             : owner.kind == DeviceKind::cuda && std::ranges::count(reader.peers, owner.index) > 0;
}

bool passes_host(std::span<const StagePlan> stages) {
  return std::ranges::any_of(stages, [&](const StagePlan& reader) {
    return std::ranges::any_of(
        stages, [&](const StagePlan& owner) { return &owner != &reader && !reaches(reader.device, owner.device); });
  });
}

// The time for which each byte of a part occupies the busiest link. A GPU reads the others' parts, and without peer
// access first writes its own.
double link_seconds(std::span<const StagePlan> stages) {
  double longest = 0;
  for (const StagePlan& stage : stages) {
    if (stage.device.kind == DeviceKind::cpu) continue;
    const double crossings = passes_host(stages) ? count_sharers(stage, stages) * static_cast<double>(stages.size())
                                                 : static_cast<double>(stages.size()) - count_sharers(stage, stages);
    longest = std::max(longest, crossings / stage.device.link_bytes_per_second);
  }
  return longest;
}

}  // namespace

Sharder::Sharder(const Checkpoint& trunk, Splitter& splitter, const Lineup& lineup)
    : splitter_(splitter), devices_(lineup.devices) {
  const ShardDivider divider(trunk);
  for (const std::vector<double>& shares : lineup.tensor_shares.empty()
                                               ? likely_shares(devices_)
                                               : std::vector<std::vector<double>>{lineup.tensor_shares}) {
    std::vector<Shard> shards = divider.divide(shares);
    if (std::ranges::find(divisions_, shards) == divisions_.end()) divisions_.push_back(std::move(shards));
  }
}

std::vector<StagePlan> Sharder::split(const PoolShape& pools) {
  std::vector<StagePlan> best;
  double best_seconds = std::numeric_limits<double>::infinity();
  for (const std::vector<Shard>& shards : divisions_) {
    std::vector<StagePlan> stages;
    for (size_t index = 0; index < shards.size(); ++index) {
      StagePlan stage =
          splitter_.stage(devices_[index], {.count = splitter_.layer_count(), .shard = shards[index]}, pools);
      if (stage.total_bytes() > stage.device.memory_bytes) break;
      stages.push_back(std::move(stage));
    }
    if (stages.size() < shards.size()) continue;
    const double seconds = times(stages, pools).decode();
    if (seconds >= best_seconds) continue;
    best_seconds = seconds;
    best = std::move(stages);
  }
  return best;
}

ShardTimes Sharder::times(std::span<const StagePlan> stages, const PoolShape& pools) {
  const ModelConfig& config = splitter_.config();
  const int block_count = 2 * splitter_.layer_count();
  ShardTimes times;
  // Each block takes as long as its slowest device.
  for (int block = 0; block < block_count; ++block) {
    double decode = 0;
    double prefill = 0;
    for (const StagePlan& stage : stages) {
      const ModelCost& model = splitter_.cost(stage.device.kind, stage.shard);
      const WeightCost& cost = (block % 2 == 0 ? model.mixers : model.feed_forwards)[block / 2];
      const bool has_state = block % 2 == 0 && config.layers[block / 2] == Mixer::delta;
      const size_t state_bytes = has_state ? 2 * StageLayout(config, stage.layers(), pools).layer_state_bytes : 0;
      const double sharers = count_sharers(stage, stages);
      decode = std::max(decode, sharers * streaming_seconds(stage.device, cost.read_bytes + state_bytes));
      prefill = std::max(prefill, sharers * splitter_.prefill_seconds(stage.device, 2 * cost.multiplications));
    }
    times.decode_work += decode + splitter_.layer_seconds() / 2;
    times.prefill_work += prefill;
  }
  const StagePlan& last = stages.back();
  times.decode_work += streaming_seconds(last.device, splitter_.cost(last.device.kind, last.shard).head.read_bytes);
  const double row_seconds = sizeof(uint16_t) * config.hidden_size * link_seconds(stages);
  times.decode_reductions = block_count * (reduction_seconds + row_seconds);
  times.prefill_reductions = block_count * (reduction_seconds / pools.prefill_rows + row_seconds);
  return times;
}

std::vector<std::string> Sharder::explain(std::span<const StagePlan> stages, const PoolShape& pools) {
  const ShardTimes predicted = times(stages, pools);
  std::vector<std::string> notes = {fmt::format(
      "Every layer is cut among the devices, which add their parts {} times a step, {}. That is about {:.0f}% of "
      "decoding and {:.0f}% of reading a prompt.",
      2 * splitter_.layer_count(), passes_host(stages) ? "through host memory" : "from each other's memory",
      100 * predicted.decode_reductions / predicted.decode(),
      100 * predicted.prefill_reductions / predicted.prefill())};
  for (const auto& [mixer, name] : {std::pair(Mixer::attention, "attention"), {Mixer::delta, "DeltaNet"}}) {
    const auto sits_out = [mixer](const StagePlan& stage) { return !stage.layers().has_heads_of(mixer); };
    if (std::ranges::count(splitter_.config().layers, mixer) > 0 && std::ranges::any_of(stages, sits_out))
      notes.push_back(
          fmt::format("A device has no {} heads: its share is less than the fewest that can be cut off.", name));
  }
  return notes;
}

}  // namespace pergola
