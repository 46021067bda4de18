#pragma once

#include "backend/device.h"

namespace pergola {

// Bytes a second at which the device reads far more memory than its caches hold: the best of a few passes. It needs
// up to a gibibyte for a moment, so call it before a model is loaded.
double measure_bandwidth(const BackendOptions& options);

namespace cuda {

double measure_bandwidth(int index);
// Bytes a second from pinned host memory to a GPU. It takes about a hundredth of a second.
double measure_link(const BackendOptions& options);

}  // namespace cuda

}  // namespace pergola
