#include "backend/cuda/attention/attention.cuh"

#include <algorithm>
#include <bit>

#include "backend/cuda/attention/work.cuh"
#include "core/error.h"

namespace pergola::cuda {
namespace {

// Prepare -------------------------------------------------------------------------------------------------------------

constexpr int prepare_threads = span_width / 4;

struct PrepareParameters {
  AttentionWork work;
  int rows_per_block;
};

// How one dimension turns: it becomes itself times the cosine, plus its partner times the sine.
struct Turn {
  int axis = 0;
  int partner_offset = 0;
  float frequency = 0;  // Negative in the first of a pair.
  float gain = 1;

  __device__ __forceinline__ void assign(const AttentionLayer& layer, int dimension) {
    const RotaryConfig& rotary = layer.config.rotary;
    if (dimension >= rotary.dimensions) return;
    const int distance = rotary.adjacent_pairs ? 1 : rotary.dimensions / 2;
    const bool second = rotary.adjacent_pairs ? dimension % 2 != 0 : dimension >= distance;
    const int pair = rotary.adjacent_pairs ? dimension / 2 : dimension - (second ? distance : 0);
    axis = pair % 3;
    partner_offset = second ? -distance : distance;
    frequency = (second ? 1.0F : -1.0F) * layer.rotary_frequencies[pair];
    gain = layer.rotary_gain;
  }

  // (cosine, sine). The fast instructions are exact enough only within one turn.
  __device__ __forceinline__ float2 factors(const DeviceRow& row) const {
    float angle = __fmul_rn(static_cast<float>(row.rotary_position[axis]), frequency);
    const float turns = rintf(angle * 0.15915494F);
    angle = fmaf(turns, 1.7484555e-7F, fmaf(turns, -6.2831855F, angle));
    return {gain * __cosf(angle), gain * __sinf(angle)};
  }
};

// Also turns NaN into a number, which keeps one sequence's fault out of the pages that the next one inherits.
__device__ __forceinline__ float4 within_half_range(float4 a) {
  const auto clamp = [](float value) { return fminf(fmaxf(value, -65504), 65504); };
  return {clamp(a.x), clamp(a.y), clamp(a.z), clamp(a.w)};
}

// A block finishes one span of the keys, the values or the queries: norm, rotary turn, and the cache's rotation.
__global__ __launch_bounds__(prepare_threads,
                             14) void prepare_kernel(const __grid_constant__ PrepareParameters parameters) {
  release_dependents();
  __shared__ alignas(16) float weighted[span_width];
  __shared__ alignas(16) float finished[span_width];
  __shared__ float square_sums[span_width / slab_width];
  const AttentionWork& work = parameters.work;
  const int kv_spans = divide_up(work.kv_width(), span_width);
  const bool is_query = blockIdx.x >= 2 * kv_spans;
  const bool is_value = !is_query && blockIdx.x >= kv_spans;
  const int span = blockIdx.x - (is_query ? 2 * kv_spans : is_value ? kv_spans : 0);
  const int width = is_query ? work.query_width() : work.kv_width();
  const CacheSide& cache = is_value ? work.value_cache : work.key_cache;

  const int own = threadIdx.x * 4;
  const int column = span * span_width + own;
  const int dimension = own & (work.head_size() - 1);
  const int group = min(column, width - 1) / group_size;
  const ProductReader reader(is_query   ? work.queries
                             : is_value ? work.values
                                        : work.keys,
                             is_query ? work.product_group(group) : group);
  const float* norm = is_query ? work.layer.query_norm : work.layer.key_norm;
  const float4 weight = norm != nullptr ? *reinterpret_cast<const float4*>(norm + dimension) : float4{1, 1, 1, 1};
  const float score_scale = is_query ? 1.44269504F * rsqrtf(static_cast<float>(work.head_size())) : 1;
  Turn turns[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) turns[i].assign(work.layer, dimension + i);

  const int first_row = blockIdx.y * parameters.rows_per_block;
  const int end_row = min(first_row + parameters.rows_per_block, work.step.row_count);
  const DeviceRun run = work.step.runs[work.step.rows[first_row].run];
  const int32_t* pages = pages_of(work.step, run.slot);
  const int octet = span * 32 + lane_index();
  const bool stores_octet = octet * 8 < work.kv_width();
  for (int row = first_row; row < end_row; ++row) {
    float2 factors[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) factors[i] = turns[i].factors(work.step.rows[row]);
    const int token = run.length + row - run.first_row;
    const OctetPlace place(cache, work.head_size(), pages, token, octet);
    await_inputs();

    float4 values = reader.read(row);
    if (row != first_row) __syncthreads();
    if (!is_value) {
      const float square_sum = warp_sum<slab_width / 4>(dot(values, values));
      if (own % slab_width == 0) square_sums[own / slab_width] = square_sum;
      values = values * weight;
      *reinterpret_cast<float4*>(weighted + own) = values;
      __syncthreads();
      float total = 0;
#pragma unroll
      for (int slab = 0; slab < span_width / slab_width; ++slab) {
        if ((slab * slab_width ^ own) < work.head_size()) total += square_sums[slab];
      }
      const float inverse = norm != nullptr ? rsqrtf(__fdividef(total, work.head_size()) + work.epsilon) : 1;
      const auto turned = [&](float value, int i) {
        return fmaf(value, factors[i].x, weighted[own + i + turns[i].partner_offset] * factors[i].y);
      };
      values = float4{turned(values.x, 0), turned(values.y, 1), turned(values.z, 2), turned(values.w, 3)} *
               (inverse * score_scale);
    }
    if (cache.bits != 16) values = hadamard<32>(values);
    values = within_half_range(values);
    if (is_query) {
      __half* query = work.scaled_queries + static_cast<size_t>(row) * width + column;
      if (column < width) *reinterpret_cast<uint2*>(query) = pack_halves(values);
      continue;
    }

    *reinterpret_cast<float4*>(finished + own) = values;
    __syncthreads();
    if (warp_index() == 0) {
      float members[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) members[i] = finished[lane_index() / 8 * slab_width + i * 8 + lane_index() % 8];
      const StoredOctet stored = encode_octet(members, cache.bits);
      if (stores_octet) place.store(stored);
    } else if (is_value && stores_octet && row == run.first_row + run.row_count - 1 &&
               token / chunk_tokens * chunk_tokens >= run.length) {
      for (int later = token + 1; later % chunk_tokens != 0; ++later) {
        OctetPlace(cache, work.head_size(), pages, later, octet).store({});
      }
    }
  }
}

// Settle --------------------------------------------------------------------------------------------------------------

struct SettleParameters {
  StepView step;
  CacheSide sides[2];
  int head_size;
  int kv_width;
  size_t layer_stride;
};

// A block moves one span of one layer's keys or values for one run, with a warp for each token of the path.
__global__ __launch_bounds__(32 *
                             max_tree_rows) void settle_kernel(const __grid_constant__ SettleParameters parameters) {
  const DeviceRun& run = parameters.step.runs[blockIdx.z];
  const int count = run.accepted_count;
  // Rows rise along a path, so it is in place if its last row is.
  if (count == 0 || run.accepted[count - 1] == count - 1) {
    release_dependents();
    await_inputs();
    return;
  }
  // Later kernels read the cache ahead of their await_inputs, so these blocks hold them back until they end.
  await_inputs();
  CacheSide cache = parameters.sides[blockIdx.x % 2];
  cache.pages.base += blockIdx.y * parameters.layer_stride;
  const int32_t* pages = pages_of(parameters.step, run.slot);
  const int octet = blockIdx.x / 2 * 32 + lane_index();
  const int depth = warp_index();
  const int start = run.length - count;
  const bool moves = depth < count && run.accepted[depth] != depth && octet * 8 < parameters.kv_width;
  StoredOctet stored;
  if (moves) stored = OctetPlace(cache, parameters.head_size, pages, start + run.accepted[depth], octet).load();
  __syncthreads();
  if (moves) OctetPlace(cache, parameters.head_size, pages, start + depth, octet).store(stored);
  __threadfence();
}

void prepare(const Queue& queue, const AttentionWork& work) {
  const int rows = work.step.row_count;
  // A block's rows must be of one run.
  const int rows_per_block = work.step.kind == StepKind::prefill ? std::min(divide_up(rows, 128), 8) : 1;
  const int spans = 2 * divide_up(work.kv_width(), span_width) +
                    (work.output.values != nullptr ? divide_up(work.query_width(), span_width) : 0);
  launch(queue, prepare_kernel, {dim3(spans, divide_up(rows, rows_per_block)), prepare_threads},
         {work, rows_per_block});
}

}  // namespace

void attend(const Queue& queue, const AttentionCall& call) {
  const AttentionConfig& config = call.layer.config;
  if (config.gated && config.head_size < group_size) {
    throw DeviceError("gated attention on a GPU needs heads of 128 or 256 dimensions");
  }
  const AttentionScratch scratch(config, call.layer.format, call.context, call.step.kind, call.step.row_count);
  AttentionWork work = {call};
  work.key_cache = cache_side(call.layer, Side::keys);
  work.value_cache = cache_side(call.layer, Side::values);
  work.group = config.head_count / config.kv_head_count;
  work.group_reciprocal = divide_up(1U << 31, static_cast<unsigned>(work.group));
  work.head_shift = std::countr_zero(static_cast<unsigned>(config.head_size));
  work.scaled_queries = reinterpret_cast<__half*>(call.scratch + scratch.queries);
  work.partials = reinterpret_cast<__half*>(call.scratch + scratch.partials);
  work.log_sums = reinterpret_cast<float*>(call.scratch + scratch.log_sums);

  prepare(queue, work);
  if (call.output.values == nullptr) return;
  if (call.step.kind == StepKind::decode) {
    attend_decode(queue, work);
  } else {
    attend_prefill(queue, work, scratch);
  }
}

void settle_pages(const Queue& queue, const StepView& step, const AttentionLayer& first, int layer_count) {
  if (step.run_count == 0 || layer_count == 0) return;
  const int kv_width = first.config.kv_head_count * first.config.head_size;
  launch(queue, settle_kernel,
         {dim3(2 * divide_up(kv_width, span_width), layer_count, step.run_count), 32 * max_tree_rows},
         {step,
          {cache_side(first, Side::keys), cache_side(first, Side::values)},
          first.config.head_size,
          kv_width,
          kv_page_bytes(first.config, first.format)});
}

}  // namespace pergola::cuda
