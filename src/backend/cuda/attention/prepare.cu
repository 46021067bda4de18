#include <algorithm>
#include <numbers>

#include "backend/cuda/attention/work.cuh"

// From the products to the cache and the scaled queries: the norm, the rotary turn, and a quantized cache's rotation.
namespace pergola::cuda {
namespace {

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

// A block's norm and rotary turn of one span of the queries or keys, of which a thread holds four values in a row.
class SpanTurner {
 public:
  __device__ __forceinline__ SpanTurner(const AttentionWork& work, const float* norm, bool enabled)
      : work_(work), has_norm_(norm != nullptr) {
    const int dimension = threadIdx.x * 4 & (work.head_size() - 1);
    if (has_norm_) weight_ = *reinterpret_cast<const float4*>(norm + dimension);
#pragma unroll
    for (int i = 0; i < 4; ++i) turns_[i].assign(work.layer, dimension + i);
    turns_any_ = __any_sync(whole_warp, enabled && dimension < work.layer.config.rotary.dimensions);
  }

  __device__ __forceinline__ void aim(int row) {
    if (!turns_any_) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) factors_[i] = turns_[i].factors(work_.step.rows[row]);
  }

  // A barrier must come between two calls.
  __device__ __forceinline__ float4 apply(float4 values, float scale) const {
    __shared__ alignas(16) float weighted[span_width];
    __shared__ float square_sums[span_width / slab_width];
    const int own = threadIdx.x * 4;
    const float square_sum = warp_sum<slab_width / 4>(dot(values, values));
    if (own % slab_width == 0) square_sums[own / slab_width] = square_sum;
    values = values * weight_;
    *reinterpret_cast<float4*>(weighted + own) = values;
    __syncthreads();
    float total = 0;
#pragma unroll
    for (int slab = 0; slab < span_width / slab_width; ++slab) {
      const bool same_head = (slab * slab_width ^ own) < work_.head_size();
      if (same_head) total += square_sums[slab];
    }
    const float inverse = has_norm_ ? rsqrtf(__fdividef(total, work_.head_size()) + work_.epsilon) : 1;
    const auto turned = [&](float value, int i) {
      return fmaf(value, factors_[i].x, weighted[own + i + turns_[i].partner_offset] * factors_[i].y);
    };
    if (turns_any_) values = {turned(values.x, 0), turned(values.y, 1), turned(values.z, 2), turned(values.w, 3)};
    return values * (inverse * scale);
  }

 private:
  const AttentionWork& work_;
  bool has_norm_;
  bool turns_any_;  // In this warp.
  float4 weight_ = {1, 1, 1, 1};
  Turn turns_[4];
  float2 factors_[4] = {};
};

// In a decode step a block has one row, and spends registers on latency.
template <bool decodes>
constexpr int resident_blocks = decodes ? 1 : 12;

// Blocks are (span of the keys, then of the values, then of the queries; rows).
template <bool decodes, int batch>
__global__ __launch_bounds__(prepare_threads, resident_blocks<decodes>)  //
    void prepare_kernel(const __grid_constant__ PrepareParameters parameters) {
  release_dependents();
  __shared__ alignas(16) float finished[span_width];
  const AttentionWork& work = parameters.work;
  const int kv_spans = divide_up(work.kv_width(), span_width);
  const bool is_query = blockIdx.x >= 2 * kv_spans;
  const bool is_value = !is_query && blockIdx.x >= kv_spans;
  const int span = blockIdx.x - (is_query ? 2 * kv_spans : is_value ? kv_spans : 0);
  const int width = is_query ? work.query_width() : work.kv_width();
  const CacheSide& cache = is_value ? work.value_cache : work.key_cache;
  const ProductView& product = is_query ? work.queries : is_value ? work.values : work.keys;
  const int column = span * span_width + threadIdx.x * 4;
  const int group = min(column, width - 1) / group_size;
  const ProductReader reader(product, is_query ? work.product_group(group) : group);
  const float scale = is_query ? std::numbers::log2e_v<float> * rsqrtf(static_cast<float>(work.head_size())) : 1;
  SpanTurner turner(work, is_query ? work.layer.query_norm : work.layer.key_norm, !is_value);

  const int first_row = blockIdx.y * (decodes ? 1 : parameters.rows_per_block);
  const int end_row = decodes ? first_row + 1 : min(first_row + parameters.rows_per_block, work.step.row_count);
  const DeviceRun run = work.step.runs[work.step.rows[first_row].run];
  const int octet = span * 32 + lane_index();
  const bool stores_octet = octet * 8 < work.kv_width();
  const auto place_of = [&](int token) {
    return OctetPlace(cache, work.head_size(), pages_of(work.step, run.slot), token, octet);
  };
  const OctetPlace first_place = place_of(run.length + first_row - run.first_row);
  turner.aim(first_row);
  await_inputs();

  auto fetched = reader.fetch<batch>(first_row);
  for (int row = first_row; row < end_row; ++row) {
    float4 values = reader.finish(fetched);
    if (!decodes && row + 1 < end_row) fetched = reader.fetch<batch>(row + 1);
    if (!decodes && row != first_row) {
      turner.aim(row);
      __syncthreads();
    }
    if (!is_value) values = turner.apply(values, scale);
    if (cache.bits != 16) values = hadamard<32>(values);
    values = within_half_range(values);
    if (is_query) {
      __half* query = work.scaled_queries + static_cast<size_t>(row) * width + column;
      if (column < width) *reinterpret_cast<uint2*>(query) = pack_halves(values);
      continue;
    }

    reinterpret_cast<float4*>(finished)[threadIdx.x] = values;
    __syncthreads();
    const int token = run.length + row - run.first_row;
    if (decodes || warp_index() == 0) {
      float members[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) members[i] = finished[lane_index() / 8 * slab_width + i * 8 + lane_index() % 8];
      const StoredOctet stored = encode_octet(members, cache.bits);
      if (stores_octet && warp_index() == 0) {
        (decodes ? first_place : place_of(token)).store(stored);
      } else if (stores_octet) {
        work.new_octet(cache.side, row, octet) = decode_octet(stored, cache.bits);
      }
    }
    const bool ends_run = row == run.first_row + run.row_count - 1;
    if (is_value && stores_octet && ends_run && token / chunk_tokens * chunk_tokens >= run.length) {
#pragma unroll 1
      for (int later = token + 1 + warp_index(); later / chunk_tokens == token / chunk_tokens; later += 2) {
        place_of(later).store({});
      }
    }
  }
}

}  // namespace

void prepare(const Queue& queue, const AttentionWork& work) {
  const int rows = work.step.row_count;
  const bool decodes = work.step.kind == StepKind::decode;
  const int rows_per_block = decodes ? 1 : std::min(divide_up(rows, 64), 16);
  const int spans = 2 * divide_up(work.kv_width(), span_width) +
                    (work.output.values != nullptr ? divide_up(work.query_width(), span_width) : 0);
  launch(queue,
         decodes                    ? prepare_kernel<true, 5>
         : work.keys.half_precision ? prepare_kernel<false, wide_batch>
                                    : prepare_kernel<false, 1>,
         {dim3(spans, divide_up(rows, rows_per_block)), prepare_threads}, {work, rows_per_block});
}

}  // namespace pergola::cuda
