#pragma once

#include "backend/cuda/projector.cuh"

// The small kernels between two projections. Each finishes one product and prepares the next operand.
namespace pergola::cuda {

// The residual, and a norm of it that is left half done: values are multiplied by `weight`, and each group's square
// sum is stored for whoever applies the row's divisor.
struct Norm {
  float* residual = nullptr;  // [row][width]
  float* square_sums = nullptr;
  const float* weight = nullptr;  // If null, only the residual is of interest.
  int width = 0;
  float epsilon = 0;
  bool restart = false;  // The residual counts as zero.
};

// residual += addend, if that has sums; operands = the norm.
void prepare_norm(const Queue& queue, int row_count, const ProductView& addend, const Norm& norm,
                  const Operands& operands);

// operands = silu(gate) * up
void prepare_activation(const Queue& queue, int row_count, const ProductView& gate, const ProductView& up,
                        const Operands& operands);

// Wide operands from what a mixer wrote in OperandForm::plain.
void prepare_plain(const Queue& queue, int row_count, const OperandView& plain, const Operands& operands);

// operands = rows `cells` of `states`.
void prepare_cells(const Queue& queue, int row_count, const float* states, const int32_t* cells, int width,
                   const Operands& operands);

struct JoinedInput {
  const float* embeddings;
  const float* embedding_weight;
  const float* states;
  const float* state_weight;
  const DeviceRow* rows;
  int width;
  float epsilon;
};

// Backend::join
void prepare_join(const Queue& queue, int row_count, const JoinedInput& input, const Operands& operands);

// Finishes `norm` into the runs' cells of `states`.
void store_states(const Queue& queue, const StepView& step, const Norm& norm, float* states);

// Rows of a product as [row][output_count].
void store_product(const Queue& queue, const ProductView& product, int first_row, int row_count, float* destination);

// For the kernels of this kind ----------------------------------------------------------------------------------------

// A warp's reader of one group of gate and up.
template <int batch>
class ProductPair {
 public:
  __device__ __forceinline__ ProductPair(const ProductView& gate, const ProductView& up, int group,
                                         int scale_offset = 0)
      : gate_(gate, group, scale_offset), up_(up, group, scale_offset) {}

  __device__ __forceinline__ void fetch(int row) {
    gate_row_ = gate_.fetch<batch>(row);
    up_row_ = up_.fetch<batch>(row);
  }

  __device__ __forceinline__ float4 activated() const { return silu(gate_.finish(gate_row_)) * up_.finish(up_row_); }

 private:
  ProductReader gate_, up_;
  FetchedRow<batch> gate_row_, up_row_;
};

// A source gives the values of an operand. Its Reader serves one warp, one group and one expert: `fetch` only starts
// loads, and `finish` uses them. `row_factor` is what is left to multiply a whole row by, once all its groups are
// finished.
struct RowSource {
  static constexpr bool rehearses = false;
  static constexpr int most_operands = max_siblings;
  __device__ float row_factor(int) const { return 1; }
};

struct ActivationSource : RowSource {
  static constexpr bool rehearses = true;
  static constexpr int most_operands = 1;
  ProductView gate, up;

  template <bool wide>
  struct Reader {
    ProductPair<wide ? wide_batch : 4> pair;

    __device__ Reader(const ActivationSource& source, int group, int expert)
        : pair(source.gate, source.up, group, expert * source.gate.stride) {}
    __device__ void fetch(int row) { pair.fetch(row); }
    __device__ float4 finish(int, bool) const { return pair.activated(); }
  };
};

// A warp's part in a Norm: one group.
class NormGroup {
 public:
  __device__ __forceinline__ NormGroup(const Norm& norm, int group)
      : norm_(norm), group_(group), column_(group * group_size + 4 * lane_index()) {
    if (norm.weight != nullptr && inside()) weight_ = __ldg(reinterpret_cast<const float4*>(norm.weight + column_));
  }

  __device__ __forceinline__ bool inside() const { return column_ < norm_.width; }
  __device__ __forceinline__ float4 load(int row) const {
    return inside() && !norm_.restart ? __ldcg(place(row)) : float4{};
  }

  // Stores the new residual and its square sum, and returns it weighted.
  __device__ __forceinline__ float4 store(int row, float4 values, bool live) const {
    if (live && inside()) *place(row) = values;
    const float square_sum = warp_sum(dot(values, values));
    store_if(live && lane_index() == 0, norm_.square_sums + row * max_hidden_groups + group_,
             __float_as_uint(square_sum));
    return weighted(values);
  }

  __device__ __forceinline__ float4 weighted(float4 values) const { return values * weight_; }

 private:
  __device__ __forceinline__ float4* place(int row) const {
    return reinterpret_cast<float4*>(norm_.residual + static_cast<size_t>(row) * norm_.width + column_);
  }

  const Norm& norm_;
  int group_;
  int column_;
  float4 weight_ = {};
};

struct NormSource : RowSource {
  static constexpr bool rehearses = true;
  ProductView addend;
  Norm norm;

  __device__ float row_factor(int row) const { return inverse_rms(norm.square_sums, row, norm.width, norm.epsilon); }

  template <bool wide>
  struct Reader {
    static constexpr int batch = wide ? wide_batch : 14;
    bool adds;
    ProductReader product;
    NormGroup group;
    float4 residual;
    FetchedRow<batch> fetched;

    __device__ Reader(const NormSource& source, int index, int)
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

}  // namespace pergola::cuda
