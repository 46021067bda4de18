#include "backend/cuda/matrix/narrow_kernel.cuh"

namespace pergola::cuda {

void launch_narrow_16(const Queue& queue, const Grid& grid, const NarrowLaunch& jobs) {
  launch(queue, narrow_kernel<2>, grid, jobs);
}

}  // namespace pergola::cuda
