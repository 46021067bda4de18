#pragma once

#include <cstddef>

#include "backend/cuda/row_layout.h"
#include "core/numeric.h"

// The sampler's scratch memory. For each draw it holds an array of each statistic, with a slot for each group of 128
// logits, and then the logits after adjustments, mask and temperature.
namespace pergola::cuda::sampling {

enum Statistic : uint8_t {
  peak,        // The group's greatest adjusted logit.
  group_mass,  // The sum of exp(logit - peak). This and the next only for draws that have no shortlist.
  best_score,  // The greatest logit + noise.
  raw_peak,    // The first two again, of the model's own logits. Only for log-probabilities.
  raw_mass,
  statistic_count,
};

inline constexpr int pick_threads = 1024;

constexpr int slot_count(int group_count) { return round_up(group_count, pick_threads); }

// Likely tokens cluster at the start of a vocabulary, so neighbouring groups go to different warps of the picking
// block. This map is its own inverse.
constexpr int transposed(int group) { return group / 1024 * 1024 + group % 32 * 32 + group / 32 % 32; }

constexpr size_t draw_floats(int group_count) {
  return size_t{statistic_count} * slot_count(group_count) + static_cast<size_t>(group_count) * group_size;
}

}  // namespace pergola::cuda::sampling
