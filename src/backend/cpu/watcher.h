#pragma once

#include <functional>
#include <memory>

#include "backend/cpu/rows.h"
#include "backend/device.h"

namespace pergola::cpu {

// Is shown the input of each projection that ends a block: a mixer's output projection, or a down projection. For an
// expert, the shared one being the last, those are the rows that were routed to it; elsewhere `expert` is 0.
using Watcher = std::function<void(int expert, Rows inputs, int row_count)>;

std::unique_ptr<Backend> make_watched_backend(const BackendOptions& options, Watcher watcher);

}  // namespace pergola::cpu
