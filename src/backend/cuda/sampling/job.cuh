#pragma once

#include <cfloat>
#include <cmath>

#include "backend/cuda/sampling/records.h"
#include "backend/cuda/sampling/sampler.cuh"

// What the sampler's two kernels are given, and the order in which they rank tokens.
namespace pergola::cuda::sampling {

inline constexpr int max_shortlist = 64;
inline constexpr int survey_groups = 16;                         // For each block.
inline constexpr int slice_tokens = survey_groups * group_size;  // Adjustments are indexed by slices of this size.

struct DeviceDraw {
  uint64_t seed;
  int32_t position;
  float temperature;
  int32_t top_k;
  float top_p;
  float min_p;
  float xtc_threshold;
  int16_t top_token_count;
  bool adjusted;
  bool masked;

  // Whether only a few of the greatest logits matter, which one warp can then deal with.
  constexpr bool has_shortlist() const { return temperature == 0 || (top_k > 0 && top_k <= max_shortlist); }
};

// The draws themselves travel as kernel parameters, which spares the usual case a trip over the bus.
struct Job {
  SampleCall call;
  int token_count;
  int mask_words;  // For each draw.
  int slice_count;
  // Pinned host memory, by draw.
  const uint32_t* masks;
  const int32_t* slice_starts;  // [slice_count + 1]: the first adjustment in or after each slice.
  const Adjustment* adjustments;
  Pick* picks;
  DeviceDraw draws[max_decode_rows];

  __device__ __forceinline__ float* statistics(int row, int statistic) const {
    return reinterpret_cast<float*>(call.scratch) + row * draw_floats(call.group_count) +
           statistic * slot_count(call.group_count);
  }
  __device__ __forceinline__ float* values(int row) const { return statistics(row, statistic_count); }

  __device__ __forceinline__ Token first_token(int group) const {
    return (call.groups != nullptr ? call.groups[group] : group) * group_size;
  }
  // An index counts the product's outputs.
  __device__ __forceinline__ Token token(int index) const {
    return first_token(index / group_size) + index % group_size;
  }
};
static_assert(sizeof(Job) <= 4096);

// The logit of a token that cannot be picked. All others are made finite.
inline constexpr float excluded = -INFINITY;

// NaN becomes the lowest number, and -0 becomes 0.
__device__ __forceinline__ float finite(float value) { return fminf(fmaxf(value, -FLT_MAX), FLT_MAX) + 0.0F; }

// A whole warp's reader of one group of the model's own logits.
class LogitReader {
 public:
  __device__ __forceinline__ LogitReader(const Job& job, int group) : LogitReader(job, group, job.first_token(group)) {}

  __device__ __forceinline__ Token token() const { return token_; }  // The lane's first.

  __device__ __forceinline__ void read(int row, float (&logits)[4]) const {
    const float4 product = reader_.read(row);
    const float values[4] = {product.x, product.y, product.z, product.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) logits[i] = token_ + i < token_count_ ? finite(values[i]) : excluded;
  }

 private:
  __device__ __forceinline__ LogitReader(const Job& job, int group, Token first)
      : reader_(job.call.logits, group, first - group * group_size),
        token_(first + lane_index() * 4),
        token_count_(job.token_count) {}

  ProductReader reader_;
  Token token_;
  int token_count_;
};

__device__ __forceinline__ float noisy(float logit, const DeviceDraw& draw, Token token) {
  return __fsub_rn(logit, logf(-logf(noise_uniform(draw.seed, draw.position, token))));
}

__device__ __forceinline__ float warp_max(float value) {
  return from_ordered(__reduce_max_sync(whole_warp, to_ordered(value)));
}

// A value and an index in one number, greater for the better token. No two are equal, so every cut is a bound on keys.
using Key = uint64_t;
inline constexpr Key no_key = 0;
inline constexpr Key any_key = Key{0x00800000} << 32;  // The least of a token that is not excluded.
inline constexpr Key greatest_key = ~Key{0};

__device__ __forceinline__ Key least_key(float value) { return Key{to_ordered(value)} << 32; }
__device__ __forceinline__ Key make_key(float value, int index) {
  return least_key(value) | ~static_cast<uint32_t>(index);
}
__device__ __forceinline__ float key_value(Key key) { return from_ordered(key >> 32); }
__device__ __forceinline__ int key_index(Key key) { return ~static_cast<uint32_t>(key); }

__device__ __forceinline__ Key warp_max(Key key) {
  const uint32_t high = __reduce_max_sync(whole_warp, static_cast<uint32_t>(key >> 32));
  return Key{high} << 32 | __reduce_max_sync(whole_warp, key >> 32 == high ? static_cast<uint32_t>(key) : 0);
}

}  // namespace pergola::cuda::sampling
