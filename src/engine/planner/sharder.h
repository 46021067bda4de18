#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/planner/splitter.h"

namespace pergola {

// The predicted seconds for one token with a short context.
struct ShardTimes {
  double decode_work = 0;
  double decode_reductions = 0;
  double prefill_work = 0;
  double prefill_reductions = 0;

  double decode() const { return decode_work + decode_reductions; }
  double prefill() const { return prefill_work + prefill_reductions; }
};

// Divides every layer among the devices of one lineup, and predicts their speed.
class Sharder {
 public:
  // Throws an Error if the model cannot be cut for so many devices.
  Sharder(const Checkpoint& trunk, Splitter& splitter, const Lineup& lineup);

  // The fastest division in which no device is overfull; empty if there is none.
  std::vector<StagePlan> split(const PoolShape& pools);
  ShardTimes times(std::span<const StagePlan> stages, const PoolShape& pools);
  // Sentences for the plan's notes.
  std::vector<std::string> explain(std::span<const StagePlan> stages, const PoolShape& pools);

 private:
  Splitter& splitter_;
  std::vector<DeviceProfile> devices_;
  // They do not depend on the pools, so that whatever fits also fits with less.
  std::vector<std::vector<Shard>> divisions_;
};

}  // namespace pergola
