#pragma once

#include <vector>

#include "engine/planner/splitter.h"

namespace pergola {

// The GPUs with all routed experts in the CPU's memory.
Lineup with_expert_caches(Lineup gpus, const DeviceProfile& cpu, int most_kept);

// The ways to use `devices` that the options allow, the fastest first.
std::vector<Lineup> possible_lineups(const std::vector<DeviceProfile>& devices, const EngineOptions& options,
                                     const ModelConfig& config);

}  // namespace pergola
