#pragma once

#include <cstddef>
#include <span>

#include "backend/device.h"

// Exactly what a back end takes from its reserve. Pure functions: they need neither the device nor a CUDA build.
namespace pergola {

size_t footprint(DeviceKind kind, const WorkspaceShape& shape);
size_t footprint(DeviceKind kind, std::span<const Matrix> projection);
size_t footprint(DeviceKind kind, const ExpertMatrices& experts);

// What changes when a layer's experts are `cached`. All zero on the CPU, whose memory is the host's.
struct CachingCost {
  size_t saved_bytes = 0;   // Of the footprint.
  size_t expert_bytes = 0;  // Of one routed expert, in host memory and in a slot.
};

CachingCost caching_cost(DeviceKind kind, const ExpertMatrices& experts);

}  // namespace pergola
