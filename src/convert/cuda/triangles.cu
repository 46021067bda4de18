// The small triangles at the leaves of factoring and solving, whose time is that of their longest chain.
#include "convert/cuda/kernels.cuh"

namespace pergola::convert::cuda {
namespace {

constexpr int leaf_size = leaf_rows;

// A thread to each column, which it holds in registers from the pivot's row on. A smaller square is continued with
// zeros.
__global__ void __launch_bounds__(leaf_size) factorize_kernel(const __grid_constant__ View square) {
  __shared__ __align__(16) float pivot_rows[2][leaf_size];  // From the pivot on.
  const int column = threadIdx.x;
  const auto is_inside = [&](int row) { return row <= column && column < square.rows; };
  float values[leaf_size];
#pragma unroll
  for (int row = 0; row < leaf_size; ++row) values[row] = is_inside(row) ? square.at(row, column) : 0;
#pragma unroll 1
  for (int pivot = 0; pivot < square.rows; ++pivot) {
    float* pivot_row = pivot_rows[pivot % 2];
    pivot_row[(column - pivot) & (leaf_size - 1)] = values[0];
    __syncthreads();
    const float inverse_root = rsqrtf(pivot_row[0]);
    const float result = values[0] * inverse_root;
    if (is_inside(pivot)) square.at(pivot, column) = result;
    const float share = -result * inverse_root;
#pragma unroll
    for (int row = 1; row < leaf_size; ++row) values[row - 1] = fmaf(share, pivot_row[row], values[row]);
  }
}

constexpr int solve_threads = 128;

struct SolveJob {
  ConstView triangle;
  View values;
};

// A thread to each column again. Rows are counted in the order in which they become known.
template <int size>
__global__ void __launch_bounds__(solve_threads) solve_kernel(const __grid_constant__ SolveJob job) {
  __shared__ __align__(16) float weights[size][size];  // [known][open - known], with the diagonal inverted.
  const int count = job.triangle.rows;
  const bool is_lower = job.triangle.is_transposed();
  const auto in_order = [&](int index) { return is_lower ? index : count - 1 - index; };
  const size_t column = blockIdx.x * solve_threads + threadIdx.x;
  const int own_count = column < job.values.columns ? count : 0;
  float values[size];
#pragma unroll
  for (int row = 0; row < size; ++row) values[row] = row < own_count ? job.values.at(in_order(row), column) : 0;
#pragma unroll 16
  for (int first = 0; first < size * size; first += solve_threads) {
    // Neighbouring threads read neighbouring values.
    const int across = threadIdx.x % size;
    const int down = (first + threadIdx.x) / size;
    const int known = is_lower ? down : across;
    const int open = is_lower ? across : down;
    weights[known][(open - known) & (size - 1)] =
        known <= open && open < count ? job.triangle.at(in_order(open), in_order(known)) : 0;
  }
  __syncthreads();
  if (threadIdx.x < count) weights[threadIdx.x][0] = 1 / weights[threadIdx.x][0];
  __syncthreads();
#pragma unroll 1
  for (int known = 0; known < own_count; ++known) {
    const float result = values[0] * weights[known][0];
    job.values.at(in_order(known), column) = result;
#pragma unroll
    for (int row = 1; row < size; ++row) values[row - 1] = fmaf(-result, weights[known][row], values[row]);
  }
}

}  // namespace

void factorize_leaf(const Queue& queue, View square) { launch(queue, factorize_kernel, {1, leaf_size}, square); }

void solve_leaf(const Queue& queue, ConstView triangle, View values) {
  launch(queue, triangle.rows <= 16 ? solve_kernel<16> : solve_kernel<leaf_size>,
         {block_count(values.columns, solve_threads), solve_threads}, SolveJob{triangle, values});
}

}  // namespace pergola::convert::cuda
