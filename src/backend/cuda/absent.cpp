// What a build without CUDA links in place of the back end.
#include "backend/bandwidth.h"
#include "backend/cuda/entry.h"
#include "backend/watcher.h"
#include "core/error.h"

namespace pergola::cuda {

std::vector<GpuInfo> list_gpus() { return {}; }

double measure_bandwidth(int /*index*/) { return 0; }
double measure_link(const BackendOptions& /*options*/) { return 0; }

std::unique_ptr<Backend> make_backend(const BackendOptions&) {
  fail("this build of Pergola has no CUDA back end; build it with PERGOLA_CUDA=1");
}

std::unique_ptr<Backend> make_watched_backend(const BackendOptions& options, const Watcher&) {
  return cuda::make_backend(options);
}

}  // namespace pergola::cuda
