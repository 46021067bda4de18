#pragma once

#include <vector>

#include "engine/plan.h"
#include "model/stage.h"

namespace pergola {

// What a Model needs in order to be loaded as planned.
std::vector<Placement> placements(const Plan& plan, const EngineOptions& options);

}  // namespace pergola
