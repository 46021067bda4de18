#include "backend/footprint.h"

#include "backend/cpu/entry.h"
#include "backend/cuda/entry.h"
#include "backend/cuda/expert_cache/layout.h"

namespace pergola {

size_t footprint(DeviceKind kind, const WorkspaceShape& shape) {
  return kind == DeviceKind::cpu ? cpu::footprint(shape) : cuda::footprint(shape) + cuda::CacheLayout(shape).bytes;
}

size_t footprint(DeviceKind kind, std::span<const Matrix> projection) {
  return kind == DeviceKind::cpu ? cpu::footprint(projection) : cuda::footprint(projection);
}

size_t footprint(DeviceKind kind, const ExpertMatrices& experts) {
  if (kind == DeviceKind::cpu) return cpu::footprint(experts);
  return cuda::footprint(experts) - (experts.cached ? cuda::caching_cost(experts).saved_bytes : 0);
}

CachingCost caching_cost(DeviceKind kind, const ExpertMatrices& experts) {
  return kind == DeviceKind::cpu ? CachingCost() : cuda::caching_cost(experts);
}

}  // namespace pergola
