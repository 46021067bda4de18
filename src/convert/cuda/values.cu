// The kernels whose speed is that of the memory.
#include <cuda_bf16.h>

#include "convert/cuda/kernels.cuh"

namespace pergola::convert::cuda {
namespace {

// A block takes a square, so that a transposed view uses all of each cache line that it touches.
constexpr int square_side = 32;
constexpr int square_warps = 4;
constexpr int thread_places = square_side / square_warps;

// Stores value(row, column) at each place where wanted(row, column) holds.
template <typename Target, typename Value, typename Wanted>
struct FillJob {
  GridView<Target> target;
  Value value;
  Wanted wanted;
};

template <typename Job>
__global__ void __launch_bounds__(32 * square_warps) fill_kernel(const __grid_constant__ Job job) {
  const size_t column = blockIdx.x * square_side + lane_index();
  const size_t first_row = blockIdx.y * square_side + warp_index() * thread_places;
  const auto is_wanted = [&](size_t row) {
    return row < job.target.rows && column < job.target.columns && job.wanted(row, column);
  };
  // The target may be a source too, so no load could otherwise start before the last store.
  float values[thread_places];
#pragma unroll
  for (int i = 0; i < thread_places; ++i) values[i] = is_wanted(first_row + i) ? job.value(first_row + i, column) : 0;
#pragma unroll
  for (int i = 0; i < thread_places; ++i) {
    if (is_wanted(first_row + i)) job.target.at(first_row + i, column) = values[i];
  }
}

struct Everywhere {
  __device__ bool operator()(size_t, size_t) const { return true; }
};

struct BelowDiagonal {
  __device__ bool operator()(size_t row, size_t column) const { return column < row; }
};

template <typename Target, typename Value, typename Wanted = Everywhere>
void fill(const Queue& queue, GridView<Target> target, const Value& value, const Wanted& wanted = {}) {
  using Job = FillJob<Target, Value, Wanted>;
  const dim3 blocks(block_count(target.columns, square_side), block_count(target.rows, square_side));
  launch(queue, fill_kernel<Job>, {blocks, 32 * square_warps}, Job{target, value, wanted});
}

template <typename Source>
struct Copied {
  GridView<const Source> source;
  __device__ float operator()(size_t row, size_t column) const { return source.at(row, column); }
};

template <typename Source>
void widen_from(const Queue& queue, const std::byte* bytes, View target) {
  const GridView<const Source> source = {reinterpret_cast<const Source*>(bytes), target.rows, target.columns,
                                         target.columns};
  if (target.is_transposed()) return fill(queue, target.transposed(), Copied<Source>{source.transposed()});
  fill(queue, target, Copied<Source>{source});
}

__device__ __forceinline__ float evaluate(const Terms& terms, size_t row, size_t column) {
  float value = terms.factor;
#pragma unroll
  for (const ConstView& view : terms.views) value *= view.data != nullptr ? view.at(row, column) : 1;
  return value;
}

struct Combined {
  ConstView old;
  float kept;
  Terms terms;
  __device__ float operator()(size_t row, size_t column) const {
    return kept * (kept != 0 ? old.at(row, column) : 0) + evaluate(terms, row, column);
  }
};

struct Exponential {
  ConstView old;
  __device__ float operator()(size_t row, size_t column) const { return expf(old.at(row, column)); }
};

struct Rounded {
  ConstView old;
  float step;
  __device__ float operator()(size_t row, size_t column) const { return step * rintf(old.at(row, column) / step); }
};

constexpr int sum_threads = 1024;

// Joins the values of all threads whose indices are equal modulo `period`, in a fixed order.
template <typename Value, typename Join>
__device__ __forceinline__ Value join_in_block(Value value, int period, const Join& join) {
  __shared__ Value values[sum_threads];
  values[threadIdx.x] = value;
  __syncthreads();
  for (int distance = blockDim.x / 2; distance >= period; distance /= 2) {
    if (threadIdx.x < distance) values[threadIdx.x] = join(values[threadIdx.x], values[threadIdx.x + distance]);
    __syncthreads();
  }
  return values[threadIdx.x % period];
}

__device__ __forceinline__ double sum_in_block(double value, int period) {
  return join_in_block(value, period, [](double first, double second) { return first + second; });
}

struct SumJob {
  Terms terms;
  double* sums;
  int block_rows;
};

__global__ void __launch_bounds__(sum_threads) row_sums_kernel(const __grid_constant__ SumJob job) {
  const ConstView& shape = job.terms.views[0];
  const size_t row = blockIdx.x * job.block_rows + threadIdx.x % job.block_rows;
  const unsigned end = row < shape.rows ? shape.columns : 0;
  const unsigned step = blockDim.x / job.block_rows;
  double sum = 0;
#pragma unroll 4
  for (unsigned column = threadIdx.x / job.block_rows; column < end; column += step) {
    sum += evaluate(job.terms, row, column);
  }
  sum = sum_in_block(sum, job.block_rows);
  if (threadIdx.x < job.block_rows && row < shape.rows) job.sums[row] += sum;
}

__global__ void __launch_bounds__(sum_threads) log_softmax_kernel(const __grid_constant__ View values) {
  float* logits = &values.at(blockIdx.x, 0);
  const unsigned count = values.columns;
  float peak = -INFINITY;
#pragma unroll 8
  for (unsigned i = threadIdx.x; i < count; i += sum_threads) peak = fmaxf(peak, logits[i]);
  peak = join_in_block(peak, 1, [](float first, float second) { return fmaxf(first, second); });
  double sum = 0;
#pragma unroll 8
  for (unsigned i = threadIdx.x; i < count; i += sum_threads) sum += expf(logits[i] - peak);
  const auto shift = static_cast<float>(log(sum_in_block(sum, 1)));
#pragma unroll 8
  for (unsigned i = threadIdx.x; i < count; i += sum_threads) logits[i] = logits[i] - peak - shift;
}

constexpr int rotation_warps = 16;

// A block to each square of the Hadamard matrix's size: its rows by warps, then its columns in shared memory.
__global__ void __launch_bounds__(32 * rotation_warps) rotate_kernel(const __grid_constant__ View values) {
  extern __shared__ float4 square[][32];
  const int lane = lane_index();
  const auto place = [&](int row) {
    return reinterpret_cast<float4*>(&values.at(blockIdx.y * hadamard_width + row, blockIdx.x * hadamard_width)) + lane;
  };
  using pergola::cuda::operator+;
  using pergola::cuda::operator*;
#pragma unroll
  for (int row = warp_index(); row < hadamard_width; row += rotation_warps) {
    square[row][lane] = pergola::cuda::hadamard(*place(row));
  }
  for (int distance = 1; distance < hadamard_width; distance *= 2) {
    __syncthreads();
    for (int pair = warp_index(); pair < hadamard_width / 2; pair += rotation_warps) {
      const int row = 2 * pair - (pair & (distance - 1));
      const float4 upper = square[row][lane];
      const float4 lower = square[row + distance][lane];
      square[row][lane] = upper + lower;
      square[row + distance][lane] = upper + lower * -1.0F;
    }
  }
  __syncthreads();
  for (int row = warp_index(); row < hadamard_width; row += rotation_warps) {
    *place(row) = square[row][lane] * (1 / sqrtf(hadamard_width));
  }
}

}  // namespace

void widen(const Queue& queue, TensorType type, const std::byte* source, View target) {
  (type == TensorType::f32   ? widen_from<float>
   : type == TensorType::f16 ? widen_from<__half>
                             : widen_from<__nv_bfloat16>)(queue, source, target);
}

void narrow(const Queue& queue, ConstView source, std::byte* target) {
  fill(queue, GridView<__half>{reinterpret_cast<__half*>(target), source.rows, source.columns, source.columns},
       Copied<float>{source});
}

void combine(const Queue& queue, View target, float kept, const Terms& terms) {
  fill(queue, target, Combined{target, kept, terms});
}

void add_row_sums(const Queue& queue, const Terms& terms, double* sums) {
  const ConstView& shape = terms.views[0];
  // Neighbouring threads read neighbouring values.
  const int block_rows = shape.is_transposed() ? 32 : 1;
  const int threads = block_rows * shape.columns > 32 * sum_threads ? sum_threads : sum_threads / 4;
  launch(queue, row_sums_kernel, {block_count(shape.rows, block_rows), threads}, SumJob{terms, sums, block_rows});
}

void exponentiate(const Queue& queue, View values) { fill(queue, values, Exponential{values}); }

void round(const Queue& queue, View values, float step) { fill(queue, values, Rounded{values, step}); }

void log_softmax(const Queue& queue, View values) {
  launch(queue, log_softmax_kernel, {block_count(values.rows, 1), sum_threads}, values);
}

void mirror(const Queue& queue, View square) {
  fill(queue, square, Copied<float>{square.transposed()}, BelowDiagonal{});
}

void rotate(const Queue& queue, View values) {
  const dim3 blocks(block_count(values.columns, hadamard_width), block_count(values.rows, hadamard_width));
  launch(queue, rotate_kernel, {blocks, 32 * rotation_warps, sizeof(float) * hadamard_width * hadamard_width}, values);
}

}  // namespace pergola::convert::cuda
