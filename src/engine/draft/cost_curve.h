#pragma once

#include <array>
#include <bitset>

#include "backend/layout.h"
#include "engine/options.h"

namespace pergola {

// What steps cost on this machine, learnt from the steps themselves, in units of a step of one row. The unit follows
// the context and the load quickly; the curve's shape is learnt from changes in the row count.
class CostCurve {
 public:
  // `row_cost` guesses, low rather than high, what each further row adds; `draft_cost` what an MTP step costs.
  CostCurve(float row_cost, float draft_cost);

  float verification(int rows) const { return costs_[rows]; }
  float draft() const { return draft_; }
  double unit_seconds() const;

  // Another context is coming, and with it another unit.
  void expect_change() { steps_since_change_ = 0; }
  void record_verification(int rows, int runs, double seconds);
  void record_draft(double seconds);

 private:
  // Matrix kernels work on 8 rows at a time, so there is a knot on each side of those steps.
  static constexpr std::array<int, 15> knots = {1, 2, 3, 4, 6, 8, 9, 12, 16, 17, 24, 32, 33, 48, max_decode_rows};

  void tabulate();

  std::array<float, knots.size()> guessed_;  // These two and `level_` are logarithms.
  std::array<float, knots.size()> shape_;
  std::array<float, knots.size()> observations_ = {};
  float level_ = 0;
  std::array<float, max_decode_rows + 1> costs_ = {};
  float draft_;
  float draft_observations_ = 0;
  int steps_since_change_ = 0;
  int last_rows_ = 0;
  int last_runs_ = 0;
  std::array<std::bitset<max_decode_rows + 1>, max_slots + 1> seen_;
};

}  // namespace pergola
