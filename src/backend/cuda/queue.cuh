#pragma once

#include <cuda_runtime.h>

#include <cstddef>

namespace pergola::cuda {

// Throws DeviceError, naming `action`, unless `status` is success.
void check(cudaError_t status, const char* action);

// A stream, and what launch shapes need to know of its card.
struct Queue {
  cudaStream_t stream = nullptr;
  int multiprocessor_count = 0;
  int shared_bytes_limit = 0;     // The most that one block may take: 99 KB on GeForce cards.
  bool dependent_launch = false;  // A kernel may start while the one before it runs: see await_inputs.
  bool bulk_copies = false;       // The code that the card runs was written for sm_90 or later.
  bool warp_groups = false;       // The card has wgmma, and this build has code for it.
  mutable bool fenced = false;    // The next kernel starts only when all before it have ended.
};

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  int cluster_blocks = 1;  // More needs sm_90.
};

void launch_erased(const Queue& queue, const void* kernel, const Grid& grid, const void* parameters);

// Every kernel takes one parameter struct, and must call await_inputs in every block.
template <typename Parameters>
void launch(const Queue& queue, void (*kernel)(Parameters), const Grid& grid, const Parameters& parameters) {
  launch_erased(queue, reinterpret_cast<const void*>(kernel), grid, &parameters);
}

// Lets the next kernel start, so that it can load its weights while this one works. Most kernels call it first of all.
__device__ __forceinline__ void release_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until all earlier kernels have ended. Before it a kernel may touch only what no other kernel of the current
// `run` writes: weights, the step's description, and its own layer's state and cached tokens (which `settle` has
// finished moving). What is read after it must not go through __ldg or const __restrict__.
__device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// await_inputs, then body(true). If kernels overlap, body(false) runs before the wait: it must store nothing, and read
// what others write only past the L1 cache. A short kernel spends most of its time missing its instructions, constants
// and page translations, and this moves those misses to where they are free.
template <typename Body>
__device__ __forceinline__ void rehearse_and_run(bool rehearses, const Body& body) {
#pragma unroll 1
  for (int pass = rehearses ? 0 : 1; pass < 2; ++pass) {
    if (pass == 1) await_inputs();
    body(pass == 1);
  }
}

}  // namespace pergola::cuda
