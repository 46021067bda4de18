#pragma once

#include <span>

#include "backend/sampling.h"

// Passes over a whole vocabulary of logits, in which minus infinity marks a token that cannot be picked.
namespace pergola::cpu {

// Logits are clamped to this, so that their differences stay finite.
inline constexpr float largest_logit = 1e38F;

// NaN becomes the lowest logit.
void copy_finite(std::span<const float> logits, float* destination);

// The sum of exp((logit - peak) * scale).
float total_weight(std::span<const float> logits, float peak, float scale);

// Appends the tokens from `first` on whose logits exceed `floor`, until `found` is nearly full. Returns the token to
// go on from. `found` needs room for at least scan_slack more.
inline constexpr size_t scan_slack = 16;
size_t collect_above(std::span<const float> logits, size_t first, float floor, std::span<ScoredToken> found,
                     size_t& count);

}  // namespace pergola::cpu
