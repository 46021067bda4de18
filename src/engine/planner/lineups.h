#pragma once

#include <vector>

#include "engine/planner/splitter.h"

namespace pergola {

// The ways to use `devices` that the options allow, the fastest first.
std::vector<Lineup> possible_lineups(const std::vector<DeviceProfile>& devices, const EngineOptions& options,
                                     const ModelConfig& config);

}  // namespace pergola
