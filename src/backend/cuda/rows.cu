#include "backend/cuda/matrix/wide.cuh"
#include "backend/cuda/rows.cuh"

namespace pergola::cuda {
namespace {

// A source gives the values of an operand. Its Reader serves one warp and one group: `fetch` only starts loads, and
// `finish` uses them. A wide product has only one part. `row_factor` is what is left to multiply a whole row by, once
// all its groups are finished.
struct Unscaled {
  static constexpr bool rehearses = false;
  __device__ float row_factor(int) const { return 1; }
};

struct NormSource {
  static constexpr bool rehearses = true;
  ProductView addend;
  Norm norm;

  __device__ float row_factor(int row) const { return inverse_rms(norm.square_sums, row, norm.width, norm.epsilon); }

  template <bool wide>
  struct Reader {
    static constexpr int batch = wide ? 1 : 10;
    bool adds;
    ProductReader product;
    NormGroup group;
    float4 residual;
    FetchedRow<batch> fetched;

    __device__ Reader(const NormSource& source, int index)
        : adds(source.addend.sums != nullptr), product(source.addend, index), group(source.norm, index) {}
    __device__ void fetch(int row) {
      residual = group.load(row);
      fetched = adds ? product.fetch<batch>(row) : FetchedRow<batch>{};
    }
    __device__ float4 finish(int row, bool live) const {
      return group.store(row, adds ? residual + product.finish(fetched) : residual, live);
    }
  };
};

struct ActivationSource : Unscaled {
  static constexpr bool rehearses = true;
  ProductView gate, up;

  template <bool wide>
  struct Reader {
    ProductPair<wide ? 1 : 4> pair;

    __device__ Reader(const ActivationSource& source, int index) : pair(source.gate, source.up, index) {}
    __device__ void fetch(int row) { pair.fetch(row); }
    __device__ float4 finish(int, bool) const { return pair.activated(); }
  };
};

struct PlainSource : Unscaled {
  const uint2* values;
  int group_count;

  template <bool wide>
  struct Reader {
    const PlainSource& source;
    int index;
    uint2 words;

    __device__ Reader(const PlainSource& plain, int group) : source(plain), index(group) {}
    __device__ void fetch(int row) { words = source.values[(row * source.group_count + index) * 32 + lane_index()]; }
    __device__ float4 finish(int, bool) const { return unpack_halves(words); }
  };
};

struct CellSource : Unscaled {
  const float* states;
  const int32_t* cells;
  int width;

  template <bool wide>
  struct Reader {
    const CellSource& source;
    int column;
    float4 values = {};

    __device__ Reader(const CellSource& cells, int group)
        : source(cells), column(group * group_size + 4 * lane_index()) {}
    __device__ void fetch(int row) {
      const float* cell = source.states + static_cast<size_t>(source.cells[row]) * source.width;
      if (column < source.width) values = *reinterpret_cast<const float4*>(cell + column);
    }
    __device__ float4 finish(int, bool) const { return values; }
  };
};

struct JoinSource : Unscaled {
  JoinedInput input;

  // Each warp takes its half's square sum by itself, which saves a launch.
  template <bool wide>
  struct Reader {
    const JoinedInput& input;
    bool second;
    int index;
    float4 weight;

    __device__ Reader(const JoinSource& source, int group)
        : input(source.input),
          second(group * group_size >= input.width),
          index(group * 32 + lane_index() - (second ? input.width / 4 : 0)),
          weight(__ldg(reinterpret_cast<const float4*>(second ? input.state_weight : input.embedding_weight) + index)) {
    }
    __device__ void fetch(int) {}
    __device__ float4 finish(int row, bool) const {
      const size_t cell = second ? input.rows[row].state_source : row;
      const auto* values =
          reinterpret_cast<const float4*>((second ? input.states : input.embeddings) + cell * input.width);
      float sum = 0;
#pragma unroll 8
      for (int i = lane_index(); i < input.width / 4; i += 32) sum += dot(values[i], values[i]);
      return values[index] * weight * rsqrtf(warp_sum(sum) / static_cast<float>(input.width) + input.epsilon);
    }
  };
};

template <typename Source>
struct PrepareJob {
  Source source;
  Operands operands;
  int group_count;
  bool rehearses;
};

constexpr int row_warps = 8;

// For the narrow kernel: a block to each group of each row. One warp finishes it, and then each operand has a warp of
// its own, since time goes by the longest chain of instructions. With more registers or warps it would not fit beside
// two blocks of that kernel, and would keep one of them from starting.
template <typename Source>
__global__ void __maxnreg__(96) prepare_groups_kernel(const __grid_constant__ PrepareJob<Source> job) {
  __shared__ float4 passes[2][32];
  release_dependents();
  const int operand = uniform_warp_index();
  const int row = blockIdx.y;
  typename Source::template Reader<false> reader(job.source, blockIdx.x);
  const OperandWriter writer(job.operands.views[operand], blockIdx.x);
  rehearse_and_run(job.rehearses, [&](bool live) {
    float4& values = passes[live][lane_index()];
    if (operand == 0) {
      reader.fetch(row);
      values = reader.finish(row, live);
    }
    __syncthreads();
    if (operand < job.operands.count) writer.write(row, values, live);
  });
}

// For the wide kernel: a block to each row, since the row has one scale. Shared memory only stands in for registers.
template <typename Source>
__global__ void __launch_bounds__(32 * row_warps, 4)
    prepare_rows_kernel(const __grid_constant__ PrepareJob<Source> job) {
  extern __shared__ float4 values[];
  __shared__ float peaks[max_siblings][row_warps];
  release_dependents();
  await_inputs();
  const int row = blockIdx.x;
  const int warp = uniform_warp_index();
  for (int group = warp; group < job.group_count; group += 2 * row_warps) {
    const bool both = group + row_warps < job.group_count;
    typename Source::template Reader<true> first(job.source, group);
    typename Source::template Reader<true> second(job.source, both ? group + row_warps : group);
    first.fetch(row);
    second.fetch(row);
    values[group * 32 + lane_index()] = first.finish(row, true);
    if (both) values[(group + row_warps) * 32 + lane_index()] = second.finish(row, true);
  }
  for (int index = 0; index < job.operands.count; ++index) {
    const OperandView& view = job.operands.views[index];
    float4* rotated = values + (index + 1 < job.operands.count ? job.group_count * 32 : 0);
    float peak = 0;
#pragma unroll 2
    for (int group = warp; group < job.group_count; group += row_warps) {
      const float4 four = OperandWriter(view, group).rotate(values[group * 32 + lane_index()]);
      rotated[group * 32 + lane_index()] = four;
      peak = fmaxf(peak, magnitude(four));
    }
    peaks[index][warp] = warp_magnitude(peak);
    __syncthreads();
    const float scale = warp_magnitude(peaks[index][lane_index() % row_warps]) / view.peak();
    for (int group = warp; group < job.group_count; group += row_warps) {
      store_operand<swizzled_offset>(view, row, group, rotated[group * 32 + lane_index()], scale);
    }
    if (warp == 0) {
      job.operands.row_scales[index * view.row_capacity + row] =
          scale * sum_headroom(view) * job.source.row_factor(row);
    }
  }
}

template <typename Source>
void prepare(const Queue& queue, int row_count, int group_count, const Source& source, const Operands& operands) {
  const PrepareJob<Source> job = {source, operands, group_count, Source::rehearses && queue.dependent_launch};
  if (operands.row_scales == nullptr) {
    launch(queue, prepare_groups_kernel<Source>, {dim3(group_count, row_count), 32 * std::max(operands.count, 1)}, job);
  } else {
    const int shared_bytes = group_count * group_size * static_cast<int>(sizeof(float)) * (operands.count > 1 ? 2 : 1);
    launch(queue, prepare_rows_kernel<Source>, {row_count, 32 * row_warps, shared_bytes}, job);
  }
}

struct StatesJob {
  StepView step;
  Norm norm;
  float* states;
};

__global__ void store_states_kernel(const __grid_constant__ StatesJob job) {
  release_dependents();
  const int group = blockIdx.x * row_warps + uniform_warp_index();
  const int row = blockIdx.y;
  const NormGroup norm(job.norm, group);
  const DeviceRun& run = job.step.runs[job.step.rows[row].run];
  const size_t cell = run.state_target + row - run.first_row;
  await_inputs();
  const float4 values =
      norm.weighted(norm.load(row)) * inverse_rms(job.norm.square_sums, row, job.norm.width, job.norm.epsilon);
  if (norm.inside()) reinterpret_cast<float4*>(job.states + cell * job.norm.width)[group * 32 + lane_index()] = values;
}

struct ProductJob {
  ProductView product;
  int first_row;
  float* destination;
};

__global__ void store_product_kernel(const __grid_constant__ ProductJob job) {
  const ProductReader reader(job.product, blockIdx.x);
  await_inputs();
  const float4 four = reader.read(job.first_row + blockIdx.y);
  const float values[4] = {four.x, four.y, four.z, four.w};
  const int column = blockIdx.x * group_size + 4 * lane_index();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column + i < job.product.output_count)
      job.destination[blockIdx.y * job.product.output_count + column + i] = values[i];
  }
}

}  // namespace

void prepare_norm(const Queue& queue, int row_count, const ProductView& addend, const Norm& norm,
                  const Operands& operands) {
  prepare(queue, row_count, divide_up(norm.width, group_size), NormSource{addend, norm}, operands);
}

void prepare_activation(const Queue& queue, int row_count, const ProductView& gate, const ProductView& up,
                        const Operands& operands) {
  prepare(queue, row_count, operands.views[0].group_count, ActivationSource{{}, gate, up}, operands);
}

void prepare_plain(const Queue& queue, int row_count, const OperandView& plain, const Operands& operands) {
  prepare(queue, row_count, plain.group_count,
          PlainSource{{}, reinterpret_cast<const uint2*>(plain.values), plain.group_count}, operands);
}

void prepare_cells(const Queue& queue, int row_count, const float* states, const int32_t* cells, int width,
                   const Operands& operands) {
  prepare(queue, row_count, operands.views[0].group_count, CellSource{{}, states, cells, width}, operands);
}

void prepare_join(const Queue& queue, int row_count, const JoinedInput& input, const Operands& operands) {
  prepare(queue, row_count, operands.views[0].group_count, JoinSource{{}, input}, operands);
}

void store_states(const Queue& queue, const StepView& step, const Norm& norm, float* states) {
  launch(queue, store_states_kernel,
         {dim3(divide_up(norm.width, group_size * row_warps), step.row_count), 32 * row_warps},
         StatesJob{step, norm, states});
}

void store_product(const Queue& queue, const ProductView& product, int first_row, int row_count, float* destination) {
  launch(queue, store_product_kernel, {dim3(product.stride / group_size, row_count), 32},
         ProductJob{product, first_row, destination});
}

}  // namespace pergola::cuda
