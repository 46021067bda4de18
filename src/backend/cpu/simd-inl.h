// Vector types and small helpers that all kernels share. Like every -inl.h file, it is read once per instruction set.
#if defined(PERGOLA_CPU_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PERGOLA_CPU_SIMD_INL_H
#undef PERGOLA_CPU_SIMD_INL_H
#else
#define PERGOLA_CPU_SIMD_INL_H
#endif

#include "backend/cpu/targets.h"

#include <hwy/highway.h>

#include <cmath>
#include <cstddef>
#include <cstdint>

// Loops over arrays of vectors must unroll for those to live in registers.
#define PERGOLA_UNROLL _Pragma("GCC unroll 32")

HWY_BEFORE_NAMESPACE();
namespace pergola::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> floats;
inline constexpr hn::ScalableTag<int32_t> integers;
inline constexpr hn::ScalableTag<uint32_t> words;
inline constexpr hn::ScalableTag<int16_t> shorts;
inline constexpr hn::ScalableTag<uint8_t> octets;
inline constexpr hn::ScalableTag<int8_t> signed_octets;
inline constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> halves;  // As many lanes as `floats`.

using Floats = hn::Vec<hn::ScalableTag<float>>;
using Integers = hn::Vec<hn::ScalableTag<int32_t>>;
using Words = hn::Vec<hn::ScalableTag<uint32_t>>;

inline constexpr int lanes = hn::MaxLanes(floats);
inline constexpr int vector_bytes = 4 * lanes;
inline constexpr int cache_line_bytes = 64;

template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_bytes(Tag tag, const void* source) {
  return hn::LoadU(tag, static_cast<const hn::TFromD<Tag>*>(source));
}

template <typename Tag>
HWY_INLINE void store_bytes(hn::Vec<Tag> value, Tag tag, void* destination) {
  hn::StoreU(value, tag, static_cast<hn::TFromD<Tag>*>(destination));
}

HWY_INLINE Floats load(const float* source) { return hn::LoadU(floats, source); }
HWY_INLINE void store(Floats value, float* destination) { hn::StoreU(value, floats, destination); }
HWY_INLINE Floats splat(float value) { return hn::Set(floats, value); }
HWY_INLINE Floats load_halves(const void* source) { return hn::PromoteTo(floats, load_bytes(halves, source)); }
HWY_INLINE void store_halves(Floats value, void* destination) {
  store_bytes(hn::DemoteTo(halves, value), halves, destination);
}

// Into the second-level cache.
template <int Bytes>
HWY_INLINE void prefetch(const std::byte* position) {
  PERGOLA_UNROLL
  for (int offset = 0; offset < Bytes; offset += cache_line_bytes) __builtin_prefetch(position + offset, 0, 2);
}

// How far ahead of a stream of reads to prefetch.
inline constexpr int prefetch_lead = 4096;

// For counts that are a multiple of `lanes`, as in all that follows.
HWY_INLINE float sum_of_squares(const float* values, int count) {
  Floats sum = hn::Zero(floats);
  for (int index = 0; index < count; index += lanes) sum = hn::MulAdd(load(values + index), load(values + index), sum);
  return hn::ReduceSum(floats, sum);
}

template <int Count>
HWY_INLINE float largest_magnitude(const float* values) {
  Floats largest = hn::Abs(load(values));
  PERGOLA_UNROLL
  for (int index = lanes; index < Count; index += lanes) largest = hn::Max(largest, hn::Abs(load(values + index)));
  return hn::ReduceMax(floats, largest);
}

HWY_INLINE void multiply_by(float factor, float* values, int count) {
  for (int index = 0; index < count; index += lanes) store(load(values + index) * splat(factor), values + index);
}

HWY_INLINE void rms_normalize(const float* values, const float* weight, int count, float epsilon, float* result) {
  const Floats scale = splat(1 / std::sqrt(sum_of_squares(values, count) / static_cast<float>(count) + epsilon));
  for (int index = 0; index < count; index += lanes) {
    store(load(values + index) * scale * load(weight + index), result + index);
  }
}

// e^x, to about 2e-7. It saturates outside about +-80, so that no caller meets an infinity or a
// denormal.
HWY_INLINE Floats exponential(Floats x) {
  x = hn::Clamp(x, splat(-80), splat(80));
  const Integers power = hn::NearestInt(x * splat(1.44269504F));
  const Floats whole = hn::ConvertTo(floats, power);
  const Floats rest = hn::MulAdd(whole, splat(2.12194440e-4F), hn::MulAdd(whole, splat(-0.693359375F), x));
  Floats series = splat(1.0F / 720);
  PERGOLA_UNROLL
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, rest, splat(term));
  }
  return hn::BitCast(floats, hn::BitCast(integers, series) + hn::ShiftLeft<23>(power));
}

HWY_INLINE Floats times_sigmoid(Floats value, Floats gate) { return value / (splat(1) + exponential(hn::Neg(gate))); }
HWY_INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// Multiplies `Width` values by the orthonormal Hadamard matrix.
template <int Width>
HWY_INLINE void hadamard(float* values) {
  constexpr int count = Width / lanes;
  Floats vectors[count];
  PERGOLA_UNROLL
  for (int index = 0; index < count; ++index) vectors[index] = load(values + index * lanes);
  PERGOLA_UNROLL
  for (int span = 1; span < lanes; span *= 2) {
    const Integers lane = hn::Iota(integers, 0);
    const auto partner = hn::IndicesFromVec(floats, lane ^ hn::Set(integers, span));
    const Floats sign =
        hn::IfThenElse(hn::RebindMask(floats, hn::TestBit(lane, hn::Set(integers, span))), splat(-1), splat(1));
    PERGOLA_UNROLL
    for (Floats& vector : vectors) vector = hn::MulAdd(vector, sign, hn::TableLookupLanes(vector, partner));
  }
  PERGOLA_UNROLL
  for (int span = 1; span < count; span *= 2) {
    PERGOLA_UNROLL
    for (int index = 0; index < count; ++index) {
      if ((index & span) != 0) continue;
      const Floats sum = vectors[index] + vectors[index + span];
      vectors[index + span] = vectors[index] - vectors[index + span];
      vectors[index] = sum;
    }
  }
  const Floats scale = splat(1 / std::sqrt(static_cast<float>(Width)));
  PERGOLA_UNROLL
  for (int index = 0; index < count; ++index) store(vectors[index] * scale, values + index * lanes);
}

}  // namespace pergola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
