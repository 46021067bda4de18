#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "core/numeric.h"

namespace pergola {

// logit = (logit > 0 ? logit / penalty : logit * penalty) + bias. A bias of minus infinity bans the token.
struct Adjustment {
  Token token = 0;
  float penalty = 1;
  float bias = 0;
};

inline constexpr int max_adjustments = 16384;  // Per draw.
inline constexpr int max_top_tokens = 20;
inline constexpr int ranked_token_count = 4;

// How to pick one output's token. Adjustments and the mask come first; then logits are divided by the temperature;
// then top-k, top-p, min-p and XTC cut, in that order; and the pick is the greatest logit + Gumbel noise among the
// rest. Temperature 0 picks the greatest logit. Ties go to the lowest token.
struct Draw {
  float temperature = 0;
  int top_k = 0;  // 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  float xtc_threshold = 0;  // Above 0, drops all but the least likely of the tokens at least this likely.
  uint64_t seed = 0;
  int position = 0;                         // Of the token being picked.
  std::span<const Adjustment> adjustments;  // In rising order of token, each once.
  std::span<const uint32_t> mask;           // If not empty, token t is allowed when bit t % 32 of word t / 32 is set.
  int top_token_count = -1;                 // From 0 up, asks for log-probabilities and this many `top` entries.
};

struct ScoredToken {
  Token token = -1;  // -1 where no token is left.
  float score = 0;
};

struct Pick {
  // The pick and its runners-up, scored by logit + noise (at temperature 0, by logit). Drafters use the margins.
  std::array<ScoredToken, ranked_token_count> ranked;
  // If asked for: from the model's own logits, before adjustments and temperature.
  float log_probability = 0;
  std::array<ScoredToken, max_top_tokens> top;

  constexpr Token token() const { return ranked[0].token; }
};

// The Gumbel noise of a token is -log(-log(u)) for this u in (0, 1). It depends on nothing else, so that a seed gives
// the same text under any drafter or batch.
constexpr float noise_uniform(uint64_t seed, int position, Token token) {
  const uint64_t bits = random_bits(random_bits(seed, position), token);
  return (static_cast<float>(bits >> 41) + 0.5F) / static_cast<float>(1 << 23);
}

}  // namespace pergola
