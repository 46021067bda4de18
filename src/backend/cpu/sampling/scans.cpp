#include "backend/cpu/sampling/scans.h"

#include <algorithm>
#include <limits>

#include "backend/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/sampling/scans.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pergola::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Floats load_logits(std::span<const float> logits, size_t first) {
  if (first + lanes <= logits.size()) return load(&logits[first]);
  return hn::LoadNOr(splat(-std::numeric_limits<float>::infinity()), floats, &logits[first], logits.size() - first);
}

void copy_finite(std::span<const float> logits, float* destination) {
  for (size_t first = 0; first < logits.size(); first += lanes) {
    const Floats values = load_logits(logits, first);
    const Floats lowest = splat(-largest_logit);
    const Floats finite = hn::IfThenElse(values > lowest, hn::Min(values, splat(largest_logit)), lowest);
    if (first + lanes <= logits.size()) {
      store(finite, destination + first);
    } else {
      hn::StoreN(finite, floats, destination + first, logits.size() - first);
    }
  }
}

// Summed in two levels, since a float would drop the many small terms.
float total_weight(std::span<const float> logits, float peak, float scale) {
  constexpr size_t run = 512;
  double total = 0;
  for (size_t start = 0; start < logits.size(); start += run) {
    Floats sum = splat(0);
    for (size_t first = start; first < std::min(start + run, logits.size()); first += lanes) {
      sum = sum + exponential((load_logits(logits, first) - splat(peak)) * splat(scale));
    }
    total += hn::ReduceSum(floats, sum);
  }
  return static_cast<float>(total);
}

size_t collect_above(std::span<const float> logits, size_t first, float floor, std::span<ScoredToken> found,
                     size_t& count) {
  for (; first < logits.size() && count + scan_slack <= found.size(); first += lanes) {
    for (uint64_t above = hn::BitsFromMask(floats, load_logits(logits, first) > splat(floor)); above != 0;
         above &= above - 1) {
      const size_t token = first + hwy::Num0BitsBelowLS1Bit_Nonzero64(above);
      found[count++] = {static_cast<Token>(token), logits[token]};
    }
  }
  return first;
}

}  // namespace
}  // namespace pergola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pergola::cpu {

HWY_EXPORT(copy_finite);
HWY_EXPORT(total_weight);
HWY_EXPORT(collect_above);

void copy_finite(std::span<const float> logits, float* destination) {
  HWY_DYNAMIC_DISPATCH(copy_finite)(logits, destination);
}

float total_weight(std::span<const float> logits, float peak, float scale) {
  return HWY_DYNAMIC_DISPATCH(total_weight)(logits, peak, scale);
}

size_t collect_above(std::span<const float> logits, size_t first, float floor, std::span<ScoredToken> found,
                     size_t& count) {
  return HWY_DYNAMIC_DISPATCH(collect_above)(logits, first, floor, found, count);
}

}  // namespace pergola::cpu
#endif
