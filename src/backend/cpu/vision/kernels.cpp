#include "backend/cpu/vision/kernels.h"

#include "backend/cpu/targets.h"
#include "backend/tower_device.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/vision/kernels.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pergola::cpu::HWY_NAMESPACE {
namespace {

// A lane is a query, so no sum crosses lanes and a head may have any width.
constexpr int tile_vectors = lanes == 16 ? 4 : 2;
constexpr int tile_queries = tile_vectors * lanes;
constexpr int tile_rows = 4;
constexpr int key_chunk = 32;
constexpr int widest_head = 72;

using QueryRow = Floats[tile_vectors];

// sums[row] += the sum over k of factors[row * row_stride + k * step] * terms[k], for tile_rows rows.
HWY_INLINE void accumulate(const float* factors, int row_stride, int step, const QueryRow* terms, int count,
                           QueryRow* sums) {
  QueryRow held[tile_rows];
  PERGOLA_UNROLL
  for (int i = 0; i < tile_rows * tile_vectors; ++i) {
    held[i / tile_vectors][i % tile_vectors] = sums[i / tile_vectors][i % tile_vectors];
  }
  for (int k = 0; k < count; ++k) {
    PERGOLA_UNROLL
    for (int i = 0; i < tile_rows * tile_vectors; ++i) {
      Floats& sum = held[i / tile_vectors][i % tile_vectors];
      sum = hn::MulAdd(splat(factors[i / tile_vectors * row_stride + k * step]), terms[k][i % tile_vectors], sum);
    }
  }
  PERGOLA_UNROLL
  for (int i = 0; i < tile_rows * tile_vectors; ++i) {
    sums[i / tile_vectors][i % tile_vectors] = held[i / tile_vectors][i % tile_vectors];
  }
}

void attend_tile(const PatchAttention& task, int first) {
  const int size = task.head_size;
  const int count = std::min(tile_queries, task.query_count - first);
  float column[tile_queries] = {};
  QueryRow queries[widest_head], sums[widest_head], scores[key_chunk], peaks, totals;
  for (int dimension = 0; dimension < size; ++dimension) {
    for (int query = 0; query < count; ++query) column[query] = task.queries[first + query][dimension];
    for (int part = 0; part < tile_vectors; ++part) {
      queries[dimension][part] = load(column + part * lanes);
      sums[dimension][part] = totals[part] = hn::Zero(floats);
      peaks[part] = splat(-1e30F);
    }
  }
  for (int start = 0; start < task.patch_count; start += key_chunk) {
    const int key_count = std::min(key_chunk, task.patch_count - start);
    for (QueryRow& row : scores) std::ranges::fill(row, hn::Zero(floats));
    for (int key = 0; key < key_count; key += tile_rows) {
      accumulate(task.keys + static_cast<size_t>(start + key) * size, size, 1, queries, size, scores + key);
    }
    for (int part = 0; part < tile_vectors; ++part) {
      Floats peak = peaks[part];
      for (int key = 0; key < key_count; ++key) peak = hn::Max(peak, scores[key][part]);
      if (!hn::AllTrue(floats, hn::Eq(peak, peaks[part]))) {
        const Floats shrink = exponential(peaks[part] - peak);
        for (int dimension = 0; dimension < size; ++dimension) sums[dimension][part] *= shrink;
        totals[part] *= shrink;
        peaks[part] = peak;
      }
      for (int key = 0; key < key_count; ++key) {
        // Smaller weights would count for nothing, and their products might be subnormal, which is slow.
        scores[key][part] = exponential(hn::Max(scores[key][part] - peak, splat(-40)));
        totals[part] += scores[key][part];
      }
    }
    for (int dimension = 0; dimension < size; dimension += tile_rows) {
      accumulate(task.values + static_cast<size_t>(start) * size + dimension, 1, size, scores, key_count,
                 sums + dimension);
    }
  }
  for (int dimension = 0; dimension < size; ++dimension) {
    for (int part = 0; part < tile_vectors; ++part) store(sums[dimension][part] / totals[part], column + part * lanes);
    for (int query = 0; query < count; ++query) task.results[first + query][dimension] = column[query];
  }
}

void attend_patches(const PatchAttention& task) {
  for (int first = 0; first < task.query_count; first += tile_queries) attend_tile(task, first);
}

void layer_norm(const float* values, const float* weight, const float* bias, int count, float epsilon, float* result) {
  Floats sum = hn::Zero(floats);
  for (int index = 0; index < count; index += lanes) sum += load(values + index);
  const Floats mean = splat(hn::ReduceSum(floats, sum) / static_cast<float>(count));
  for (int index = 0; index < count; index += lanes) store(load(values + index) - mean, result + index);
  rms_normalize(result, weight, count, epsilon, result);
  for (int index = 0; index < count; index += lanes) store(load(result + index) + load(bias + index), result + index);
}

void tanh_gelu(const float* values, int count, float* result) {
  for (int index = 0; index < count; index += lanes) {
    const Floats x = load(values + index);
    store(times_sigmoid(x, x * hn::MulAdd(x * x, splat(gelu_cubic), splat(gelu_linear))), result + index);
  }
}

}  // namespace
}  // namespace pergola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pergola::cpu {

HWY_EXPORT(attend_patches);
HWY_EXPORT(layer_norm);
HWY_EXPORT(tanh_gelu);

void attend_patches(const PatchAttention& task) { HWY_DYNAMIC_DISPATCH(attend_patches)(task); }

void layer_norm(const float* values, const float* weight, const float* bias, int count, float epsilon, float* result) {
  HWY_DYNAMIC_DISPATCH(layer_norm)(values, weight, bias, count, epsilon, result);
}

void tanh_gelu(const float* values, int count, float* result) {
  HWY_DYNAMIC_DISPATCH(tanh_gelu)(values, count, result);
}

}  // namespace pergola::cpu
#endif
