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
constexpr float greatest_error = 0.5F;  // Larger ones are mostly the machine's other work.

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
  const float clipped = std::clamp(error, -2 * greatest_error, greatest_error);
  if (runs != last_runs_) {
    level_ += error;
  } else if (rows == last_rows_) {
    level_ += level_rate * clipped;
  } else {
    float explained = 0;
    for (const auto& [knot, part] : {std::pair(above - 1, 1 - weight), std::pair(above, weight)}) {
      observations_[knot] += part;
      const float rate = part * std::max(1 / (1 + observations_[knot]), least_shape_rate);
      shape_[knot] += rate * clipped;
      explained += part * rate;
    }
    level_ += level_rate * (1 - 2 * explained) * clipped;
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
  draft_ *= std::exp(0.1F * std::clamp(error, -2 * greatest_error, greatest_error));
}

}  // namespace pergola
