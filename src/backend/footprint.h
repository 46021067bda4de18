#pragma once

#include <cstddef>
#include <span>

#include "backend/device.h"

// Exactly what a back end takes from its reserve. Pure functions: they need neither the device nor a CUDA build.
namespace pergola {

size_t footprint(DeviceKind kind, const WorkspaceShape& shape);
size_t footprint(DeviceKind kind, std::span<const Matrix> projection);
size_t footprint(DeviceKind kind, const ExpertMatrices& experts);

}  // namespace pergola
