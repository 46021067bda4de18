#include "backend/oracles/sampling.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace pergola::testing {
namespace {

constexpr int group_tokens = 128;
constexpr double greatest = std::numeric_limits<float>::max();

double made_finite(double logit) { return std::isnan(logit) ? -greatest : std::clamp(logit, -greatest, greatest); }

bool better(const Candidate& a, const Candidate& b) {
  return a.logit != b.logit ? a.logit > b.logit : a.token < b.token;
}

void keep_best(std::vector<Candidate>& tokens, size_t count) {
  if (count < tokens.size()) {
    std::ranges::nth_element(tokens, std::next(tokens.begin(), static_cast<ptrdiff_t>(count)), better);
    tokens.resize(count);
  }
  std::ranges::sort(tokens, better);
}

std::vector<Candidate> scored_tokens(std::span<const float> logits, std::span<const int32_t> groups) {
  std::vector<Candidate> tokens;
  for (Token token = 0; token < std::ssize(logits); ++token) {
    if (groups.empty() || std::ranges::binary_search(groups, token / group_tokens)) {
      tokens.push_back({token, made_finite(logits[token])});
    }
  }
  return tokens;
}

std::vector<Candidate> allowed_tokens(std::span<const Candidate> tokens, const Draw& draw) {
  std::vector<Candidate> allowed;
  for (auto [token, logit] : tokens) {
    if (!draw.mask.empty() && (draw.mask[token / 32] >> token % 32 & 1) == 0) continue;
    const auto found = std::ranges::lower_bound(draw.adjustments, token, {}, &Adjustment::token);
    if (found != draw.adjustments.end() && found->token == token) {
      if (found->bias == -std::numeric_limits<float>::infinity()) continue;
      logit = (logit > 0 ? logit / found->penalty : logit * found->penalty) + found->bias;
    }
    allowed.push_back({token, made_finite(draw.temperature > 0 ? logit / draw.temperature : logit)});
  }
  return allowed;
}

// In units of the probability of a token with the logit `top`.
double mass(std::span<const Candidate> tokens, double top) {
  double sum = 0;
  for (const Candidate& token : tokens) sum += std::exp(token.logit - top);
  return sum;
}

}  // namespace

std::vector<Candidate> survivors(std::span<const float> logits, const Draw& draw, std::span<const int32_t> groups) {
  std::vector<Candidate> tokens = allowed_tokens(scored_tokens(logits, groups), draw);
  if (draw.temperature == 0) {
    keep_best(tokens, ranked_token_count);
    return tokens;
  }
  keep_best(tokens, draw.top_k > 0 ? draw.top_k : tokens.size());
  if (tokens.empty()) return tokens;
  const double top = tokens.front().logit;
  const auto weight = [&](const Candidate& token) { return std::exp(token.logit - top); };
  if (draw.top_p < 1) {
    double missing = draw.top_p * mass(tokens, top) - 1;
    size_t count = 1;
    for (; count < tokens.size() && missing > 0; ++count) missing -= weight(tokens[count]);
    tokens.resize(count);
  }
  std::erase_if(tokens, [&](const Candidate& token) { return weight(token) < draw.min_p; });
  if (draw.xtc_threshold > 0) {
    const double least = draw.xtc_threshold * mass(tokens, top);
    const auto likely = std::ranges::count_if(tokens, [&](const Candidate& token) { return weight(token) >= least; });
    if (likely > 1) tokens.erase(tokens.begin(), tokens.begin() + likely - 1);
  }
  return tokens;
}

Pick expected_pick(std::span<const float> logits, const Draw& draw, std::span<const int32_t> groups) {
  std::vector<Candidate> tokens = survivors(logits, draw, groups);
  if (draw.temperature > 0) {
    for (auto& [token, logit] : tokens) {
      logit -= std::log(-std::log(double{noise_uniform(draw.seed, draw.position, token)}));
    }
  }
  keep_best(tokens, ranked_token_count);
  Pick pick;
  for (size_t i = 0; i < tokens.size(); ++i) pick.ranked.at(i) = {tokens[i].token, static_cast<float>(tokens[i].logit)};
  if (draw.top_token_count < 0) return pick;

  tokens = scored_tokens(logits, groups);
  const double top = std::ranges::min(tokens, better).logit;
  const double log_mass = std::log(mass(tokens, top));
  const auto log_probability = [&](Token token) {
    return static_cast<float>(made_finite(logits[token]) - top - log_mass);
  };
  if (pick.token() >= 0) pick.log_probability = log_probability(pick.token());
  keep_best(tokens, draw.top_token_count);
  for (size_t i = 0; i < tokens.size(); ++i) pick.top.at(i) = {tokens[i].token, log_probability(tokens[i].token)};
  return pick;
}

}  // namespace pergola::testing
