#include "backend/cpu/sampling/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "backend/cpu/sampling/scans.h"

namespace pergola::cpu {
namespace {

constexpr float banned = -std::numeric_limits<float>::infinity();
constexpr int group_tokens = 128;
// The Gumbel noise lies between -2.82 and 16.64.
constexpr float noise_range = 19.5F;

constexpr auto better = [](const ScoredToken& one, const ScoredToken& other) {
  return one.score > other.score || (one.score == other.score && one.token < other.token);
};

// Unnormalised probabilities.
struct Weigher {
  float peak;
  float temperature;

  double operator()(const ScoredToken& candidate) const { return std::exp((candidate.score - peak) / temperature); }

  double total(std::span<const ScoredToken> candidates) const {
    double sum = 0;
    for (const ScoredToken& candidate : candidates) sum += (*this)(candidate);
    return sum;
  }

  // A logit a little under that of this weight.
  float floor(double weight) const {
    return std::nextafter(peak + temperature * static_cast<float>(std::log(weight) - 1e-3), banned);
  }
};

// Keeps each candidate whose betters weigh less than `mass`, by bisecting with selections.
std::span<ScoredToken> cut_to_mass(std::span<ScoredToken> candidates, double mass, const Weigher& weigh) {
  size_t kept = 0;
  for (size_t end = candidates.size(); kept < end;) {
    const std::span<ScoredToken> open = candidates.subspan(kept, end - kept);
    const size_t middle = open.size() / 2;
    std::ranges::nth_element(open, open.begin() + static_cast<ptrdiff_t>(middle), better);
    const double before = weigh.total(open.first(middle));
    if (before < mass || kept + middle == 0) {
      mass -= before + weigh(open[middle]);
      kept += middle + 1;
    } else {
      end = kept + middle;
    }
  }
  return candidates.first(kept);
}

template <typename Predicate>
std::span<ScoredToken> without(std::span<ScoredToken> candidates, const Predicate& dropped) {
  return {candidates.begin(), std::remove_if(candidates.begin(), candidates.end(), dropped)};
}

std::span<ScoredToken> exclude_top_choices(std::span<ScoredToken> candidates, float threshold, const Weigher& weigh) {
  const double least_weight = threshold * weigh.total(candidates);
  ScoredToken last_likely = *std::ranges::min_element(candidates, better);
  for (const ScoredToken& candidate : candidates) {
    if (better(last_likely, candidate) && weigh(candidate) >= least_weight) last_likely = candidate;
  }
  return without(candidates, [&](const ScoredToken& candidate) { return better(candidate, last_likely); });
}

void rank_with_noise(std::span<const ScoredToken> candidates, const Draw& draw,
                     std::array<ScoredToken, ranked_token_count>& ranked) {
  for (const ScoredToken& candidate : candidates) {
    const float logit = std::clamp(candidate.score / draw.temperature, -largest_logit, largest_logit);
    const float uniform = noise_uniform(draw.seed, draw.position, candidate.token);
    ScoredToken& last = ranked.back();
    // The noise is below -log(1 - u), which the exponent of 1 - u bounds. That spares most logarithms.
    const auto most_noise = static_cast<float>(127 - (std::bit_cast<int32_t>(1 - uniform) >> 23)) * 0.7F;
    if (last.token >= 0 && logit + most_noise < last.score) continue;
    const ScoredToken noisy = {candidate.token, logit - std::log(-std::log(uniform))};
    if (last.token >= 0 && !better(noisy, last)) continue;
    last = noisy;
    for (size_t place = ranked.size() - 1;
         place > 0 && (ranked[place - 1].token < 0 || better(noisy, ranked[place - 1])); --place) {
      std::swap(ranked[place], ranked[place - 1]);
    }
  }
}

}  // namespace

Sampler::Sampler(int token_count) : logits_(token_count), candidates_(token_count + scan_slack) {}

void Sampler::read(const float* logits, std::span<const int32_t> groups) {
  if (groups.empty()) return copy_finite({logits, logits_.size()}, logits_.data());
  std::ranges::fill(logits_, banned);
  for (const size_t group : groups) {
    const size_t first = group * group_tokens;
    if (first < logits_.size())
      copy_finite({logits + first, std::min<size_t>(group_tokens, logits_.size() - first)}, &logits_[first]);
  }
}

void Sampler::constrain(const Draw& draw) {
  for (const Adjustment& adjustment : draw.adjustments) {
    if (static_cast<size_t>(adjustment.token) >= logits_.size()) continue;
    float& logit = logits_[adjustment.token];
    if (logit == banned) continue;
    logit = (logit > 0 ? logit / adjustment.penalty : logit * adjustment.penalty) + adjustment.bias;
    logit = adjustment.bias == banned ? banned : std::fmin(std::fmax(logit, -largest_logit), largest_logit);
  }
  if (draw.mask.empty()) return;
  for (size_t first = 0; first < logits_.size(); first += 32) {
    const uint32_t allowed = first / 32 < draw.mask.size() ? draw.mask[first / 32] : 0;
    if (allowed == ~0U) continue;
    for (size_t bit = 0; bit < std::min<size_t>(32, logits_.size() - first); ++bit) {
      logits_[first + bit] = (allowed >> bit & 1) != 0 ? logits_[first + bit] : banned;
    }
  }
}

// In no order. Whenever the list has doubled it is cut back, and the scan goes on above its worst.
Sampler::Candidates Sampler::best(size_t count) {
  const Candidates room = Candidates(candidates_).first(std::min(2 * count + 4 * scan_slack, candidates_.size()));
  size_t found = 0;
  float floor = banned;
  for (size_t token = 0; token < logits_.size();) {
    token = collect_above(logits_, token, floor, room, found);
    if (found <= count) continue;
    std::ranges::nth_element(room.first(found), room.begin() + static_cast<ptrdiff_t>(count - 1), better);
    found = count;
    floor = room[count - 1].score;
  }
  return room.first(found);
}

Sampler::Candidates Sampler::ranked_best(size_t count) {
  const Candidates candidates = best(count);
  std::ranges::sort(candidates, better);
  return candidates;
}

Sampler::Candidates Sampler::above(float floor) {
  size_t found = 0;
  collect_above(logits_, 0, floor, candidates_, found);
  return Candidates(candidates_).first(found);
}

Sampler::Candidates Sampler::survivors(const Draw& draw) {
  const bool cuts_to_count = draw.top_k > 0 && static_cast<size_t>(draw.top_k) < logits_.size();
  Candidates candidates = best(cuts_to_count ? draw.top_k : ranked_token_count);
  if (candidates.empty()) return candidates;
  const auto [first, last] = std::ranges::minmax(candidates, better);
  const Weigher weigh = {first.score, draw.temperature};

  double total = 0;
  if (cuts_to_count) {
    total = weigh.total(candidates);
  } else {
    // Leave out at once what no cut would keep, or what no noise could lift into the ranks.
    float floor = draw.xtc_threshold > 0 ? banned : std::nextafter(last.score - noise_range * draw.temperature, banned);
    if (draw.min_p > 0) floor = std::max(floor, weigh.floor(std::min(draw.min_p, 1.0F)));
    if (draw.top_p < 1) {
      total = total_weight(logits_, weigh.peak, std::min(1 / draw.temperature, largest_logit));
      floor = std::max(floor, weigh.floor((1 - draw.top_p) * total / static_cast<double>(logits_.size())));
    }
    candidates = above(floor);
  }
  if (draw.top_p < 1) candidates = cut_to_mass(candidates, draw.top_p * total, weigh);
  if (draw.min_p > 0) {
    candidates = without(candidates,
                         [&](const ScoredToken& candidate) { return weigh(candidate) < std::min(draw.min_p, 1.0F); });
  }
  return draw.xtc_threshold > 0 ? exclude_top_choices(candidates, draw.xtc_threshold, weigh) : candidates;
}

Pick Sampler::pick(const float* logits, std::span<const int32_t> groups, const Draw& draw) {
  Pick pick;
  read(logits, groups);
  float peak = 0;
  float log_total = 0;
  if (draw.top_token_count >= 0) {
    const size_t count = std::min(draw.top_token_count, max_top_tokens);
    const Candidates top = ranked_best(std::max<size_t>(count, 1));
    if (top.empty()) return pick;
    peak = top[0].score;
    log_total = std::log(total_weight(logits_, peak, 1));
    for (size_t rank = 0; rank < std::min(count, top.size()); ++rank) {
      pick.top[rank] = {top[rank].token, top[rank].score - peak - log_total};
    }
  }

  constrain(draw);
  if (draw.temperature > 0) {
    rank_with_noise(survivors(draw), draw, pick.ranked);
  } else {
    std::ranges::copy(ranked_best(ranked_token_count), pick.ranked.begin());
  }

  if (draw.top_token_count >= 0 && pick.token() >= 0) {
    copy_finite({logits + pick.token(), 1}, &pick.log_probability);
    pick.log_probability = pick.log_probability - peak - log_total;
  }
  return pick;
}

}  // namespace pergola::cpu
