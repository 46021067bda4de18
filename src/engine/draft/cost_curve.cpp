#include "engine/draft/cost_curve.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace pergola {
namespace {

constexpr float level_rate = 0.3F;
constexpr float least_shape_rate = 0.05F;
// Row counts that are out of favour drift back to their hopeful guess, and so are tried again now and then.
constexpr float forgetting_rate = 0.0005F;
// The machine's other work only ever adds time, so once something is known a slow step counts for little.
constexpr float greatest_fall = 0.5F;
constexpr float greatest_rise = 0.06F;
constexpr float greatest_first_rise = 0.6F;
constexpr int settling_steps = 3;

// The knot at or above `rows`, and its weight against the one below.
std::pair<size_t, float> locate(std::span<const int> knots, int rows) {
  const size_t above = std::max<size_t>(std::ranges::lower_bound(knots, rows) - knots.begin(), 1);
  return {above, static_cast<float>(rows - knots[above - 1]) / static_cast<float>(knots[above] - knots[above - 1])};
}

}  // namespace

CostCurve::CostCurve(float row_cost, float draft_cost) : draft_(draft_cost) {
  for (size_t knot = 0; knot < knots.size(); ++knot) {
    const auto rows = static_cast<float>(knots[knot]);
    guessed_[knot] = std::log(1 + row_cost * (rows - 1) + std::max(rows - 8, 0.0F) / 40);
  }
  shape_ = guessed_;
  tabulate();
}

void CostCurve::tabulate() {
  std::array<float, knots.size()> at_knots = {};
  std::ranges::transform(shape_, at_knots.begin(), [&](float shape) { return std::exp(shape - shape_[0]); });
  costs_[0] = costs_[1] = 1;
  for (size_t above = 1; above < knots.size(); ++above) {
    const float slope = (at_knots[above] - at_knots[above - 1]) / static_cast<float>(knots[above] - knots[above - 1]);
    for (int rows = knots[above - 1] + 1; rows <= knots[above]; ++rows) costs_[rows] = costs_[rows - 1] + slope;
  }
}

double CostCurve::unit_seconds() const { return std::exp(level_ + shape_[0]); }

void CostCurve::record_verification(int rows, int runs, double seconds) {
  // The first step of a size also pays for its recording.
  if (!seen_[runs][rows]) {
    seen_[runs][rows] = true;
    return;
  }
  const auto [above, weight] = locate(knots, rows);
  const float error =
      static_cast<float>(std::log(seconds)) - level_ - std::lerp(shape_[above - 1], shape_[above], weight);
  if (runs != last_runs_) steps_since_change_ = 0;
  const float level_error = std::clamp(error, -greatest_fall, greatest_rise);
  if (steps_since_change_ < settling_steps) {
    level_ += steps_since_change_++ == 0 ? error : std::min(error, 0.0F);
  } else if (rows == last_rows_ && observations_[weight > 0.5F ? above : above - 1] >= settling_steps) {
    level_ += level_rate * level_error;
  } else {
    float explained = 0;
    for (const auto& [knot, part] : {std::pair(above - 1, 1 - weight), std::pair(above, weight)}) {
      const float novelty = 1 / (1 + observations_[knot]);
      const float rate = part * std::max(novelty, least_shape_rate);
      shape_[knot] += rate * std::clamp(error, -greatest_fall, std::max(greatest_first_rise * novelty, greatest_rise));
      observations_[knot] += part;
      explained += part * rate;
    }
    level_ += level_rate * (1 - explained) * level_error;
  }
  for (size_t knot = 1; knot < knots.size(); ++knot) {
    shape_[knot] += forgetting_rate * std::min(guessed_[knot] + shape_[0] - shape_[knot], 0.0F);
  }
  tabulate();
  last_rows_ = rows;
  last_runs_ = runs;
}

void CostCurve::record_draft(double seconds) {
  if (last_rows_ == 0) return;
  const float error = static_cast<float>(std::log(seconds / (unit_seconds() * draft_)));
  const float novelty = 1 / (1 + draft_observations_++ / 8);
  draft_ *= std::exp(0.15F * std::clamp(error, -greatest_fall, std::max(greatest_first_rise * novelty, greatest_rise)));
}

}  // namespace pergola
