#include "backend/footprint.h"

#include "backend/cpu/entry.h"
#include "backend/cuda/entry.h"

namespace pergola {

size_t footprint(DeviceKind kind, const WorkspaceShape& shape) {
  return kind == DeviceKind::cpu ? cpu::footprint(shape) : cuda::footprint(shape);
}

size_t footprint(DeviceKind kind, std::span<const Matrix> projection) {
  return kind == DeviceKind::cpu ? cpu::footprint(projection) : cuda::footprint(projection);
}

size_t footprint(DeviceKind kind, const ExpertMatrices& experts) {
  return kind == DeviceKind::cpu ? cpu::footprint(experts) : cuda::footprint(experts);
}

}  // namespace pergola
