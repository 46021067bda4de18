// Products in true fp32, which factors and feedback need: TF32's errors are as large as a Hessian's small eigenvalues.
#include "convert/cuda/kernels.cuh"

namespace pergola::convert::cuda {
namespace {

// A block sums a square, and each thread 2 x 2 squares of four by four within it.
constexpr int tile_side = 128;
constexpr int panel_depth = 16;
constexpr int thread_count = 256;
constexpr int thread_loads = tile_side * panel_depth / 4 / thread_count;

// [depth][row or column of the sum]. The padding spreads a transposing store over the banks.
using Panel = float[panel_depth][tile_side + 4];

struct ProductJob {
  ConstView left, right;  // Both with the depth as their rows.
  View sum;
  float factor;
  Triangle wanted;
};

// A thread's part of one panel, on its way from a view to shared memory.
template <bool transposed>
class PanelLoad {
 public:
  __device__ __forceinline__ void fetch(const ConstView& view, int first_step, int first_place) {
#pragma unroll
    for (int i = 0; i < thread_loads; ++i) {
      const unsigned row = first_step + step(i);
      const unsigned column = first_place + place(i);
      const float* start = view.data + (transposed ? column * view.column_step + row : row * view.row_step + column);
      values_[i] = row < view.rows && column < view.columns ? *reinterpret_cast<const float4*>(start) : float4{};
    }
  }

  __device__ __forceinline__ void store(Panel& panel) const {
#pragma unroll
    for (int i = 0; i < thread_loads; ++i) {
      if constexpr (transposed) {
        const float four[] = {values_[i].x, values_[i].y, values_[i].z, values_[i].w};
#pragma unroll
        for (int j = 0; j < 4; ++j) panel[step(i) + j][place(i)] = four[j];
      } else {
        *reinterpret_cast<float4*>(&panel[step(i)][place(i)]) = values_[i];
      }
    }
  }

 private:
  __device__ static int step(int i) { return transposed ? threadIdx.x % 4 * 4 : threadIdx.x / 32 + 8 * i; }
  __device__ static int place(int i) { return transposed ? threadIdx.x / 4 + 64 * i : threadIdx.x % 32 * 4; }

  float4 values_[thread_loads];
};

template <bool transposed>
__global__ void __launch_bounds__(thread_count, 2) product_kernel(const __grid_constant__ ProductJob job) {
  __shared__ __align__(16) Panel lefts[2], rights[2];
  if (job.wanted == Triangle::upper && blockIdx.x < blockIdx.y) return;
  const int first_row = blockIdx.y * tile_side;
  const int first_column = blockIdx.x * tile_side;
  const int depth = job.left.rows;
  const int own_row = (warp_index() / 2 * 4 + lane_index() / 8) * 4;
  const int own_column = (warp_index() % 2 * 8 + lane_index() % 8) * 4;

  PanelLoad<transposed> left;
  PanelLoad<false> right;
  left.fetch(job.left, 0, first_row);
  right.fetch(job.right, 0, first_column);
  float sums[8][8] = {};
  for (int first = 0, turn = 0; first < depth; first += panel_depth, turn ^= 1) {
    left.store(lefts[turn]);
    right.store(rights[turn]);
    __syncthreads();
    left.fetch(job.left, first + panel_depth, first_row);
    right.fetch(job.right, first + panel_depth, first_column);
#pragma unroll
    for (int step = 0; step < panel_depth; ++step) {
      __align__(16) float rows[8];
      __align__(16) float columns[8];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        reinterpret_cast<float4*>(rows)[half] = *reinterpret_cast<float4*>(&lefts[turn][step][own_row + 64 * half]);
        reinterpret_cast<float4*>(columns)[half] =
            *reinterpret_cast<float4*>(&rights[turn][step][own_column + 64 * half]);
      }
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[i / 8][i % 8] = fmaf(rows[i / 8], columns[i % 8], sums[i / 8][i % 8]);
    }
  }

#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const unsigned row = first_row + own_row + quarter / 2 * 64;
    const unsigned column = first_column + own_column + quarter % 2 * 64;
    if (row >= job.sum.rows || column >= job.sum.columns) continue;
    const auto place = [&](int i) { return reinterpret_cast<float4*>(&job.sum.at(row + i, column)); };
    const float4 old[] = {*place(0), *place(1), *place(2), *place(3)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* four = &sums[quarter / 2 * 4 + i][quarter % 2 * 4];
      *place(i) = {fmaf(job.factor, four[0], old[i].x), fmaf(job.factor, four[1], old[i].y),
                   fmaf(job.factor, four[2], old[i].z), fmaf(job.factor, four[3], old[i].w)};
    }
  }
}

}  // namespace

void multiply_add(const Queue& queue, float factor, ConstView left, ConstView right, View sum, Triangle wanted) {
  const dim3 blocks(block_count(sum.columns, tile_side), block_count(sum.rows, tile_side));
  launch(queue, left.is_transposed() ? product_kernel<false> : product_kernel<true>, {blocks, thread_count},
         ProductJob{left.transposed(), right, sum, factor, wanted});
}

}  // namespace pergola::convert::cuda
