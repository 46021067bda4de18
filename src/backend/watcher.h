#pragma once

#include <functional>
#include <memory>

#include "backend/device.h"

namespace pergola {

// Is shown the input of each projection that ends a block: a mixer's output projection, or a down projection. For an
// expert, the shared one being the last, those are the rows that were routed to it; elsewhere `expert` is 0.
using Watcher = std::function<void(int expert, const float* inputs, size_t stride, int row_count)>;

// A back end for prefills of one block each, whose rows stay on the device: what `begin`, `emitted`, `read_logits` and
// the watcher name is device memory. Other queues must be done with it before `run`. `watcher` must outlive the back
// end, and may change or be empty from run to run.
std::unique_ptr<Backend> make_watched_backend(const BackendOptions& options, const Watcher& watcher);

namespace cpu {
std::unique_ptr<Backend> make_watched_backend(const BackendOptions& options, const Watcher& watcher);
}
namespace cuda {
std::unique_ptr<Backend> make_watched_backend(const BackendOptions& options, const Watcher& watcher);
}

}  // namespace pergola
