#include "backend/device.h"

#include "backend/cpu/entry.h"
#include "backend/cuda/entry.h"

namespace pergola {

std::vector<GpuInfo> list_gpus() { return cuda::list_gpus(); }

std::unique_ptr<Backend> make_backend(const BackendOptions& options) {
  return options.kind == DeviceKind::cpu ? cpu::make_backend(options) : cuda::make_backend(options);
}

}  // namespace pergola
