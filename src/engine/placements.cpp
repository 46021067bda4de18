#include "engine/placements.h"

#include "core/error.h"

namespace pergola {

std::vector<Placement> placements(const Plan& plan, const EngineOptions& options) {
  std::vector<Placement> result;
  for (const StagePlan& stage : plan.stages) {
    if (!stage.device.present) fail("there is no {} here: it can only be planned for", stage.device.name);
    BackendOptions backend = options.backend;
    backend.kind = stage.device.kind;
    backend.index = stage.device.index;
    result.push_back({backend, stage.layers(), stage.reserved_bytes(), options.make_backend});
  }
  return result;
}

}  // namespace pergola
