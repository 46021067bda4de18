#include "engine/draft/acceptance.h"

#include <algorithm>

namespace pergola {
namespace {

constexpr std::array<float, Evidence::share_bins - 1> share_edges = {0.03F, 0.08F, 0.18F, 0.35F, 0.55F,
                                                                     0.75F, 0.9F,  0.97F, 0.995F};
constexpr std::array<float, Evidence::share_bins> share_guesses = {0.01F, 0.04F, 0.1F,  0.21F, 0.37F,
                                                                   0.55F, 0.72F, 0.84F, 0.92F, 0.97F};
// Classes: none; a weak and a strong second echo; then the best echo by strength; then the three with names.
constexpr std::array<int, 7> strength_edges = {2, 3, 4, 6, 8, 16, 32};
constexpr std::array<float, Evidence::lookup_classes> lookup_guesses = {
    0, 0.06F, 0.15F, 0.14F, 0.25F, 0.35F, 0.5F, 0.65F, 0.8F, 0.9F, 0.96F, 0, 0.5F, 0.45F};
constexpr float prior_trials = 5;

}  // namespace

uint8_t Evidence::of_mtp(float share, bool first_step) {
  return 2 + (first_step ? 0 : share_bins) + (std::ranges::upper_bound(share_edges, share) - share_edges.begin());
}

uint8_t Evidence::of_lookup(int strength, bool best_echo) {
  if (!best_echo) return strength < 4 ? 1 : 2;
  return 3 + (std::ranges::upper_bound(strength_edges, strength) - strength_edges.begin());
}

float Evidence::guess() const {
  const float echo = lookup_guesses[lookup];
  if (mtp == not_asked) return echo;
  if (mtp == passed_over) return echo * echo * 0.7F;
  const float share = share_guesses[(mtp - 2) % share_bins];
  if (lookup == against_copy) return share * share * 0.5F;
  return 1 - (1 - share) * (1 - echo * echo);
}

float Acceptance::estimate(Evidence evidence, float prior) const {
  const Tally& tally = tallies_[evidence.mtp][evidence.lookup];
  return (tally.hits + prior_trials * prior) / (tally.trials + prior_trials);
}

void Acceptance::record(Evidence evidence, bool accepted) {
  Tally& tally = tallies_[evidence.mtp][evidence.lookup];
  const float kept = 1 - 1 / memory_;
  tally.hits = tally.hits * kept + (accepted ? 1.0F : 0.0F);
  tally.trials = tally.trials * kept + 1;
}

}  // namespace pergola
