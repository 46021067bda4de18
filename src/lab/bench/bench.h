#pragma once

#include <cstdint>
#include <vector>

#include "lab/bench/cases.h"
#include "lab/report/results.h"
#include "lab/target.h"

namespace pergola::lab {

struct BenchSettings {
  std::vector<BenchCase> cases;
  int repetitions = 5;
  Sampling sampling{.temperature = 1};
};

// Measures each case in turn. One that cannot be measured gives a row that says why, and makes this return false.
bool run_bench(const TargetSettings& target, const BenchSettings& settings, Results& results);

// Rates over the time in which all of the answers were being decoded.
struct SteadyState {
  double tokens_per_second = 0;  // Of all streams together.
  // Summed over the streams. Not every server counts rounds.
  double seconds = 0;
  double tokens = 0;
  int rounds = 0;
  int drafted_tokens = 0;
};
SteadyState steady_state(const std::vector<Answer>& answers);

}  // namespace pergola::lab
