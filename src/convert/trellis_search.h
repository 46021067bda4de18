#pragma once

#include "core/numeric.h"

// What the tail-biting Viterbi search is on every device. A window comes from the state of its high bits, and leads to
// the state of its low ones. A short search across the ring's seam chooses the state there, and the full one then
// starts and ends in it.
namespace pergola::convert {

inline constexpr int window_count = 1 << 16;

// The bits that enter the window at a position.
constexpr int new_bits(int half_bits, int position) { return (half_bits + position % 2) / 2; }

// The positions on each side of the seam that the short search visits. Paths have all but forgotten their ends after
// 128 bits.
constexpr int seam_reach(int half_bits) { return round_up(2 * 128 / half_bits, 2); }

}  // namespace pergola::convert
