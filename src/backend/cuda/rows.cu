#include "backend/cuda/experts/router.cuh"
#include "backend/cuda/rows.cuh"
#include "backend/cuda/wide_rows.cuh"

namespace pergola::cuda {
namespace {

struct PlainSource : RowSource {
  const uint2* values;
  int group_count;

  template <bool wide>
  struct Reader {
    const PlainSource& source;
    int index;
    uint2 words;

    __device__ Reader(const PlainSource& plain, int group, int) : source(plain), index(group) {}
    __device__ void fetch(int row) { words = source.values[(row * source.group_count + index) * 32 + lane_index()]; }
    __device__ float4 finish(int, bool) const { return unpack_halves(words); }
  };
};

struct CellSource : RowSource {
  const float* states;
  const int32_t* cells;
  int width;

  template <bool wide>
  struct Reader {
    const CellSource& source;
    int column;
    float4 values = {};

    __device__ Reader(const CellSource& cells, int group, int)
        : source(cells), column(group * group_size + 4 * lane_index()) {}
    __device__ void fetch(int row) {
      const float* cell = source.states + static_cast<size_t>(source.cells[row]) * source.width;
      if (column < source.width) values = *reinterpret_cast<const float4*>(cell + column);
    }
    __device__ float4 finish(int, bool) const { return values; }
  };
};

struct JoinSource : RowSource {
  JoinedInput input;

  // Each warp takes its half's square sum by itself, which saves a launch.
  template <bool wide>
  struct Reader {
    const JoinedInput& input;
    bool second;
    int index;
    float4 weight;

    __device__ Reader(const JoinSource& source, int group, int)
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
  bool rehearses;
};

// For the narrow kernel: a block to each group of each row. One warp finishes it, and then each operand has a warp of
// its own, since time goes by the longest chain of instructions. With more registers or warps it would not fit beside
// two blocks of that kernel, and would keep one of them from starting.
template <typename Source>
__global__ void __maxnreg__(96) prepare_groups_kernel(const __grid_constant__ PrepareJob<Source> job) {
  __shared__ float4 passes[2][32];
  release_dependents();
  const int operand = uniform_warp_index();
  const int row = blockIdx.y;
  typename Source::template Reader<false> reader(job.source, blockIdx.x, 0);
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

template <typename Source>
void prepare(const Queue& queue, int row_count, int group_count, const Source& source, const Operands& operands) {
  if (operands.row_scales != nullptr) return prepare_wide(queue, row_count, group_count, source, operands);
  launch(queue, prepare_groups_kernel<Source>, {dim3(group_count, row_count), 32 * std::max(operands.count, 1)},
         {source, operands, Source::rehearses && queue.dependent_launch});
}

constexpr int row_warps = 8;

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
  const int group_count = divide_up(norm.width, group_size);
  const NormSource source = {{}, addend, norm};
  if (operands.router.sums != nullptr) return prepare_logits(queue, row_count, source, operands.router);
  // A wide product needs the wide kernel, even if no operand follows.
  if (addend.row_scales != nullptr) return prepare_wide(queue, row_count, group_count, source, operands);
  prepare(queue, row_count, group_count, source, operands);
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
