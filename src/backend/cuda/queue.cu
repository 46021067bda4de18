#include "backend/cuda/queue.cuh"

#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "core/error.h"

namespace pergola::cuda {
namespace {

// Function attributes belong to a (device, kernel) pair, and are set on its first launch.
void configure(const Queue& queue, const void* kernel) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, bool> configured;
  int device = 0;
  check(cudaGetDevice(&device), "asking for the current GPU");
  const std::lock_guard lock(mutex);
  if (std::exchange(configured[{device, kernel}], true)) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             queue.shared_bytes_limit - static_cast<int>(attributes.sharedSizeBytes)),
        "raising a kernel's shared memory");
  // Kernels share a multiprocessor only if they agree on its split between cache and shared memory.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
        "setting a kernel's cache split");
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    throw DeviceError(std::string("the GPU failed while ") + action + ": " + cudaGetErrorString(status));
  }
}

void launch_erased(const Queue& queue, const void* kernel, const Grid& grid, const void* parameters) {
  configure(queue, kernel);
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (!std::exchange(queue.fenced, false) && queue.dependent_launch) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = grid.blocks;
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = queue.stream;
  config.attrs = attributes;
  config.numAttrs = count;
  void* arguments[] = {const_cast<void*>(parameters)};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace pergola::cuda
