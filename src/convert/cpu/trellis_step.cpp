#include "convert/cpu/trellis_step.h"

#include "backend/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "convert/cpu/trellis_step.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace pergola::convert::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Lanes are consecutive states. Their windows come from at most eight states, which one shuffle spreads.
template <int doublings, int most_lanes = 32>
uint16_t advance_with(const TrellisStep& step) {
  constexpr hn::CappedTag<uint16_t, most_lanes> costs;
  constexpr hn::RebindToSigned<decltype(costs)> numbers;
  constexpr size_t lanes = hn::MaxLanes(costs);
  constexpr size_t vectors = 4;
  const size_t state_count = size_t{1} << (16 - step.leaving);
  const size_t choice_count = size_t{1} << step.leaving;
  const int entering = step.entering;
  const auto source_lanes = hn::ShiftRightSame(hn::Iota(costs, 0), entering);
  const auto spread = hn::Add(hn::Mul(source_lanes, hn::Set(costs, 0x0202)), hn::Set(costs, 0x0100));
  const auto target = hn::Set(numbers, step.target);
  const auto least_before = hn::Set(costs, step.least_before);
  auto least = hn::Set(costs, 0xFFFF);

  for (size_t first = 0; first < state_count; first += vectors * lanes) {
    const int16_t* values = step.values + first / state_run * state_run * choice_count + first % state_run;
    const uint16_t* before = step.before + (first >> entering);
    hn::Vec<decltype(costs)> best[vectors];
#pragma GCC unroll 4
    for (auto& vector : best) vector = hn::Set(costs, 0xFFFF);
    for (size_t choice = 0; choice < choice_count; ++choice, values += state_run, before += state_count >> entering) {
#pragma GCC unroll 4
      for (size_t index = 0; index < vectors; ++index) {
        auto error = hn::SaturatedSub(target, hn::Load(numbers, values + index * lanes));
#pragma GCC unroll 3
        for (int done = 0; done < doublings; ++done) error = hn::SaturatedAdd(error, error);
        const auto so_far = hn::TableLookupBytes(hn::LoadDup128(costs, before + (index * lanes >> entering)), spread);
        const auto cost = hn::SaturatedAdd(so_far, hn::BitCast(costs, hn::MulFixedPoint15(error, error)));
        best[index] = hn::Min(best[index], cost);
      }
    }
#pragma GCC unroll 4
    for (size_t index = 0; index < vectors; ++index) {
      const auto cost = hn::Sub(best[index], least_before);
      least = hn::Min(least, cost);
      hn::Store(cost, costs, step.after + first + index * lanes);
    }
  }
  return hn::ReduceMin(costs, least);
}

uint16_t advance(const TrellisStep& step) {
  if (step.entering == 1) return advance_with<0, 16>(step);
  if (step.doublings == 0) return advance_with<0>(step);
  if (step.doublings == 1) return advance_with<1>(step);
  return step.doublings == 2 ? advance_with<2>(step) : advance_with<3>(step);
}

}  // namespace
}  // namespace pergola::convert::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pergola::convert {

HWY_EXPORT(advance);

uint16_t advance(const TrellisStep& step) { return HWY_DYNAMIC_DISPATCH(advance)(step); }

}  // namespace pergola::convert
#endif
