#pragma once

#include <cstdint>

namespace pergola::convert {

// The codebook is stored by runs of this many states, and within each by the bits that leave.
inline constexpr int state_run = 128;
// How far past the last cost a step may read.
inline constexpr int cost_slack = 8;

// One position of the Viterbi search. A window comes from the state of its high 16 - `entering` bits, and leads to the
// state of its low 16 - `leaving` bits. It costs (value - target)^2 * 4^doublings / 2^15, where every operation
// saturates.
struct TrellisStep {
  int entering = 0;
  int leaving = 0;
  int doublings = 0;  // Up to 3.
  int16_t target = 0;
  const int16_t* values = nullptr;  // [state / state_run][leaving bits][state % state_run], aligned.
  const uint16_t* before = nullptr;
  uint16_t least_before = 0;  // Taken off the results, to keep them within 16 bits.
  uint16_t* after = nullptr;
};

// Gives each state the cost of its cheapest window, and returns the least of them.
uint16_t advance(const TrellisStep& step);

}  // namespace pergola::convert
