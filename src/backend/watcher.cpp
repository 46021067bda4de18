#include "backend/watcher.h"

namespace pergola {

std::unique_ptr<Backend> make_watched_backend(const BackendOptions& options, const Watcher& watcher) {
  return (options.kind == DeviceKind::cpu ? cpu::make_watched_backend : cuda::make_watched_backend)(options, watcher);
}

}  // namespace pergola
