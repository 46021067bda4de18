#include "backend/tower_device.h"

#include "backend/cpu/vision/tower.h"
#include "backend/cuda/vision/layout.h"

namespace pergola {

size_t tower_bytes(DeviceKind kind, const TowerWeights& tower, int max_tokens) {
  return kind == DeviceKind::cpu ? cpu::tower_bytes(tower, max_tokens) : cuda::tower_bytes(tower, max_tokens);
}

}  // namespace pergola
