#include "backend/cuda/matrix/wide.cuh"
#include "backend/cuda/vision/kernels.cuh"

namespace pergola::cuda {
namespace {

constexpr int block_warps = 8;
constexpr int block_threads = 32 * block_warps;
// A warp takes one group of this many rows, so that several loads are in flight.
constexpr int warp_rows = 4;
constexpr int max_width_groups = max_tower_width / group_size;

// Products are held in half precision, divided by this, which leaves room for outliers of a million. One fixed scale
// spares a pass over each row.
constexpr float product_scale = 16;

__device__ __forceinline__ int column_of(int group) { return group * group_size + 4 * lane_index(); }
__device__ __forceinline__ float4 load_four(const float* values) { return *reinterpret_cast<const float4*>(values); }
__device__ __forceinline__ float4 load_four(const __half* values) {
  return unpack_halves(*reinterpret_cast<const uint2*>(values));
}

__device__ __forceinline__ void write_group(const OperandView& view, int row, int group, float4 values) {
  store_operand<swizzled_offset>(view, row, group, OperandWriter(view, group).rotate(values),
                                 product_scale / sum_headroom(view));
}

// A warp's reader of one group.
class BiasedReader {
 public:
  __device__ __forceinline__ BiasedReader(const BiasedProduct& source, int group)
      : product_(source.product),
        column_(column_of(group)),
        reader_(source.product, group),
        bias_(load_four(source.bias + column_of(group))) {}

  // A wide product is always one part of halves, and without a branch the loads of several rows go out together.
  __device__ __forceinline__ float4 gather(int row) const {
    return load_four(static_cast<const __half*>(product_.sums) + static_cast<size_t>(row) * product_.stride + column_);
  }
  __device__ __forceinline__ float4 finish(float4 sums) const { return reader_.finish(sums, product_scale) + bias_; }

 private:
  const ProductView& product_;
  int column_;
  ProductReader reader_;
  float4 bias_;
};

// In a grid of (groups, rows), calls store(row, load(row)) for the warp's rows.
template <typename Load, typename Store>
__device__ __forceinline__ void for_warp_rows(int row_count, const Load& load, const Store& store) {
  const int first = (blockIdx.y * block_warps + warp_index()) * warp_rows;
  await_inputs();
  decltype(load(0)) values[warp_rows];
#pragma unroll
  for (int i = 0; i < warp_rows; ++i) values[i] = load(min(first + i, row_count - 1));
#pragma unroll
  for (int i = 0; i < warp_rows; ++i) {
    if (first + i < row_count) store(first + i, values[i]);
  }
}

Grid group_grid(int group_count, int row_count) {
  return {dim3(group_count, divide_up(row_count, block_warps * warp_rows)), block_threads};
}

struct EmbedJob {
  PatchRange range;
  const uint8_t* pixels;
  const float* positions;
  OperandView operand;
};

// The grid's first groups are the operand's, and the others the residual's.
__global__ void __launch_bounds__(block_threads) embed_kernel(const __grid_constant__ EmbedJob job) {
  release_dependents();
  const PatchRange& range = job.range;
  const int group = blockIdx.x;
  if (group < job.operand.group_count) {
    const auto load = [&](int row) {
      const size_t offset = range.grid.pixel_offset(range.first + row, column_of(group));
      const uchar4 four = *reinterpret_cast<const uchar4*>(job.pixels + offset);
      return make_float4(four.x, four.y, four.z, four.w) * (1 / 127.5F) + float4{-1, -1, -1, -1};
    };
    for_warp_rows(range.count, load, [&](int row, float4 values) { write_group(job.operand, row, group, values); });
    return;
  }
  const int column = column_of(group - job.operand.group_count);
  const auto load = [&](int row) {
    float4 sum = {};
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const PatchGrid::Tap tap = range.grid.position_tap(range.first + row, corner);
      sum = sum + load_four(job.positions + tap.place * range.width + column) * tap.weight;
    }
    return sum;
  };
  for_warp_rows(range.count, load, [&](int row, float4 values) {
    *reinterpret_cast<float4*>(range.residual + static_cast<size_t>(range.first + row) * range.width + column) = values;
  });
}

struct NormJob {
  PatchRange range;
  LayerNorm norm;
  TowerOperands operands;
};

// A warp to each patch.
__global__ void __launch_bounds__(block_threads) layer_norm_kernel(const __grid_constant__ NormJob job) {
  release_dependents();
  await_inputs();
  const int patch = blockIdx.x * block_warps + warp_index();
  if (patch >= job.range.count) return;
  const int width = job.range.width;
  const int group_count = width / group_size;
  const float* row = job.range.residual + static_cast<size_t>(job.range.first + patch) * width;
  float4 values[max_width_groups];
  float sum = 0;
#pragma unroll
  for (int group = 0; group < max_width_groups; ++group) {
    values[group] = group < group_count ? load_four(row + column_of(group)) : float4{};
    sum += dot(values[group], {1, 1, 1, 1});
  }
  const float shift = -warp_sum(sum) / static_cast<float>(width);
  float square_sum = 0;
#pragma unroll
  for (int group = 0; group < max_width_groups; ++group) {
    values[group] = values[group] + float4{shift, shift, shift, shift};
    if (group < group_count) square_sum += dot(values[group], values[group]);
  }
  const float scale = rsqrtf(warp_sum(square_sum) / static_cast<float>(width) + job.norm.epsilon);
  const int first_group = patch % job.norm.row_patches * group_count;
#pragma unroll
  for (int group = 0; group < max_width_groups; ++group) {
    if (group >= group_count) break;
    const float4 normed = values[group] * scale * load_four(job.norm.weight + column_of(group)) +
                          load_four(job.norm.bias + column_of(group));
#pragma unroll 1
    for (int index = 0; index < job.operands.count; ++index) {
      write_group(job.operands.views[index], patch / job.norm.row_patches, first_group + group, normed);
    }
  }
}

struct HeadsJob {
  PatchRange range;
  BiasedProduct products[3];
  TowerHeads heads;
};

// A block to each cell's queries, keys or values. Those past the picture's end are zero: a weight of zero would not
// cancel whatever else lay there.
template <int head_size>
__global__ void __launch_bounds__(32 * max_width_groups) store_heads_kernel(const __grid_constant__ HeadsJob job) {
  constexpr int half = head_size / 2;
  __shared__ __align__(16) float rows[cell_patches][max_tower_width];
  __shared__ __align__(16) float cosines[cell_patches][half];
  __shared__ __align__(16) float sines[cell_patches][half];
  release_dependents();
  const PatchRange& range = job.range;
  const int side = blockIdx.y;
  const int first = blockIdx.x * cell_patches;
  const bool inside = first < range.count;
  const BiasedReader reader(job.products[side], warp_index());
  for (int i = threadIdx.x; i < cell_patches * half; i += blockDim.x) {
    const int j = i % half;
    const float frequency = exp2f(-log2f(PatchGrid::rotary_base) * static_cast<float>(j % (half / 2)) / (half / 2));
    const int position = side == 2 ? 0 : range.grid.rotary_position(range.first + first + i / half, j, half / 2);
    sincospif(static_cast<float>(position) * frequency * 0.318309886F, &sines[i / half][j], &cosines[i / half][j]);
  }
  await_inputs();
  const int column = column_of(warp_index());
  float4 own[cell_patches];
#pragma unroll
  for (int i = 0; i < cell_patches; ++i) own[i] = inside ? reader.gather(first + i) : float4{};
#pragma unroll
  for (int i = 0; i < cell_patches; ++i) {
    own[i] = inside ? reader.finish(own[i]) : float4{};
    *reinterpret_cast<float4*>(&rows[i][column]) = own[i];
  }
  __syncthreads();

  const int head = column / head_size;
  const int dimension = column % head_size;
  const bool lower = dimension < half;
  // Scores come out in powers of two.
  const float gain = side == 0 ? 1.44269504F * rsqrtf(head_size) : 1;
#pragma unroll
  for (int i = 0; i < cell_patches; ++i) {
    const float4 partner = load_four(&rows[i][lower ? column + half : column - half]) * (lower ? -1.0F : 1.0F);
    const float4 turned =
        own[i] * load_four(&cosines[i][dimension % half]) + partner * load_four(&sines[i][dimension % half]);
    const size_t patch = range.first + first + i;
    __half* place = side == 0 ? job.heads.queries + patch * range.width + column
                              : (side == 1 ? job.heads.keys : job.heads.values) +
                                    (head * job.heads.padded_patches + patch) * tower_head_pitch + dimension;
    *reinterpret_cast<uint2*>(place) = pack_halves(turned * gain);
  }
}

struct GatherJob {
  const __half* rows;
  int row_count;
  int width;
  OperandView operand;
};

__global__ void __launch_bounds__(block_threads) gather_kernel(const __grid_constant__ GatherJob job) {
  release_dependents();
  const auto load = [&](int row) {
    return load_four(job.rows + static_cast<size_t>(row) * job.width + column_of(blockIdx.x));
  };
  for_warp_rows(job.row_count, load,
                [&](int row, float4 values) { write_group(job.operand, row, blockIdx.x, values); });
}

struct ActivationJob {
  BiasedProduct product;
  int row_count;
  OperandView operand;
};

template <bool exact>
__global__ void __launch_bounds__(block_threads) activate_kernel(const __grid_constant__ ActivationJob job) {
  release_dependents();
  const BiasedReader reader(job.product, blockIdx.x);
  const auto gelu = [](float x) {
    return x * (exact ? 0.5F + 0.5F * erff(x * 0.70710678F) : sigmoid(x * (gelu_linear + gelu_cubic * x * x)));
  };
  const auto store = [&](int row, float4 sums) {
    const float4 four = reader.finish(sums);
    write_group(job.operand, row, blockIdx.x, {gelu(four.x), gelu(four.y), gelu(four.z), gelu(four.w)});
  };
  for_warp_rows(job.row_count, [&](int row) { return reader.gather(row); }, store);
}

struct StoreJob {
  BiasedProduct product;
  int row_count;
  bool adds;
  float* rows;
};

__global__ void __launch_bounds__(block_threads) store_rows_kernel(const __grid_constant__ StoreJob job) {
  release_dependents();
  const BiasedReader reader(job.product, blockIdx.x);
  const int width = job.product.product.output_count;
  const bool inside = column_of(blockIdx.x) < width;
  struct Loaded {
    float4 old, sums;
  };
  const auto place = [&](int row) { return job.rows + static_cast<size_t>(row) * width + column_of(blockIdx.x); };
  const auto load = [&](int row) {
    return Loaded{job.adds && inside ? load_four(place(row)) : float4{}, reader.gather(row)};
  };
  for_warp_rows(job.row_count, load, [&](int row, const Loaded& loaded) {
    const float4 values = loaded.old + reader.finish(loaded.sums);
    if (inside) *reinterpret_cast<float4*>(place(row)) = values;
  });
}

}  // namespace

void embed_patches(const Queue& queue, const PatchRange& range, const uint8_t* pixels, const float* positions,
                   const OperandView& operand) {
  launch(queue, embed_kernel, group_grid(operand.group_count + range.width / group_size, range.count),
         EmbedJob{range, pixels, positions, operand});
}

void normalize_patches(const Queue& queue, const PatchRange& range, const LayerNorm& norm,
                       const TowerOperands& operands) {
  launch(queue, layer_norm_kernel, {divide_up(range.count, block_warps), block_threads},
         NormJob{range, norm, operands});
}

void store_heads(const Queue& queue, const PatchRange& range, const BiasedProduct (&products)[3],
                 const TowerHeads& heads) {
  launch(queue, heads.head_size == 64 ? store_heads_kernel<64> : store_heads_kernel<72>,
         {dim3(round_up(range.count, tower_key_chunk) / cell_patches, 3), range.width / 4},
         HeadsJob{range, {products[0], products[1], products[2]}, heads});
}

void gather_heads(const Queue& queue, const PatchRange& range, const TowerHeads& heads, const OperandView& operand) {
  launch(queue, gather_kernel, group_grid(operand.group_count, range.count),
         GatherJob{heads.queries + static_cast<size_t>(range.first) * range.width, range.count, range.width, operand});
}

void activate_rows(const Queue& queue, int row_count, const BiasedProduct& product, bool exact,
                   const OperandView& operand) {
  launch(queue, exact ? activate_kernel<true> : activate_kernel<false>, group_grid(operand.group_count, row_count),
         ActivationJob{product, row_count, operand});
}

void store_rows(const Queue& queue, int row_count, const BiasedProduct& product, bool adds, float* rows) {
  launch(queue, store_rows_kernel, group_grid(product.product.stride / group_size, row_count),
         StoreJob{product, row_count, adds, rows});
}

}  // namespace pergola::cuda
