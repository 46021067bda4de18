#include "backend/cpu/rows.h"

#include "backend/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/rows.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pergola::cpu::HWY_NAMESPACE {
namespace {

void add_scaled(float factor, const float* values, int count, float* sums) {
  for (int index = 0; index < count; index += lanes) {
    store(hn::MulAdd(splat(factor), load(values + index), load(sums + index)), sums + index);
  }
}

void normalize_row(const float* values, const float* weight, int count, float epsilon, float* result) {
  rms_normalize(values, weight, count, epsilon, result);
}

void activate_row(const float* gate, const float* up, int count, float* result) {
  for (int index = 0; index < count; index += lanes) store(silu(load(gate + index)) * load(up + index), result + index);
}

}  // namespace
}  // namespace pergola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pergola::cpu {

HWY_EXPORT(add_scaled);
HWY_EXPORT(normalize_row);
HWY_EXPORT(activate_row);

void add_scaled(float factor, const float* values, int count, float* sums) {
  HWY_DYNAMIC_DISPATCH(add_scaled)(factor, values, count, sums);
}

void normalize_row(const float* values, const float* weight, int count, float epsilon, float* result) {
  HWY_DYNAMIC_DISPATCH(normalize_row)(values, weight, count, epsilon, result);
}

void activate_row(const float* gate, const float* up, int count, float* result) {
  HWY_DYNAMIC_DISPATCH(activate_row)(gate, up, count, result);
}

}  // namespace pergola::cpu
#endif
