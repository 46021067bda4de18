#include "engine/sampling/sampler.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.h"

namespace pergola {
namespace {

constexpr float banned = -std::numeric_limits<float>::infinity();
constexpr int longest_repeat = 64;  // DRY's penalty is overwhelming long before this.
constexpr float greatest_repeat_penalty = 1e4F;
constexpr int max_bans = max_adjustments / 4;
constexpr Token xtc_stream = -1;  // No token's noise comes from it.

int window_size(int setting) { return setting < 0 ? std::numeric_limits<int>::max() : setting; }

// Joins the neighbours that name one token.
void combine(std::vector<Adjustment>& adjustments) {
  size_t kept = 0;
  for (const Adjustment& next : adjustments) {
    if (kept > 0 && adjustments[kept - 1].token == next.token) {
      adjustments[kept - 1].penalty *= next.penalty;
      adjustments[kept - 1].bias += next.bias;
    } else {
      adjustments[kept++] = next;
    }
  }
  adjustments.resize(kept);
}

// Joins what lies from `middle` on, which is in order of token like the rest.
void merge(std::vector<Adjustment>& adjustments, size_t middle) {
  if (middle == 0 || middle == adjustments.size()) return;
  std::ranges::inplace_merge(adjustments, adjustments.begin() + static_cast<ptrdiff_t>(middle), {}, &Adjustment::token);
  combine(adjustments);
}

}  // namespace

Sampler::Sampler(const Request& request, std::span<const Token> prompt)
    : request_(request),
      settings_(request.sampler),
      counts_generated_(settings_.presence_penalty != 0 || settings_.frequency_penalty != 0),
      window_(settings_.repetition_penalty != 1 ? window_size(settings_.repetition_window) : 0),
      history_(prompt.begin(), prompt.end()) {
  for (const Token token : prompt.last(std::min(size(), window_))) count(token, 0, 1);
  for (const auto& [token, bias] : settings_.logit_bias) biases_.push_back({.token = token, .bias = bias});
  if (request.ignore_eos) {
    for (const Token token : request.stop_tokens) biases_.push_back({.token = token, .bias = banned});
  }
  std::ranges::stable_sort(biases_, {}, &Adjustment::token);
  combine(biases_);
}

void Sampler::count(Token token, int generated, int recent) {
  if (token < 0) return;
  auto place = std::ranges::lower_bound(counts_, token, {}, &Count::token);
  if (place == counts_.end() || place->token != token) place = counts_.insert(place, {.token = token});
  place->generated += generated;
  place->recent += recent;
  if (place->generated == 0 && place->recent == 0) counts_.erase(place);
}

void Sampler::count_last(int sign) {
  if (!counts_generated_ && window_ == 0) return;
  count(history_.back(), counts_generated_ ? sign : 0, window_ > 0 ? sign : 0);
  if (window_ > 0 && size() > window_) count(history_[size() - 1 - window_], 0, -sign);
}

void Sampler::push(Token token) {
  history_.push_back(token);
  count_last(1);
}

void Sampler::pop() {
  count_last(-1);
  history_.pop_back();
  while (!bans_.empty() && bans_.back().position > size()) bans_.pop_back();
}

void Sampler::ban(Token token) {
  if (std::ssize(bans_) >= max_bans && bans_[bans_.size() - max_bans].position == size()) {
    throw RequestError("banned_strings", fmt::format("the banned strings rule out over {} tokens in a row", max_bans));
  }
  bans_.push_back({size(), token});
}

bool Sampler::breaks_repeats(Token token) const {
  if (token < 0) return true;
  if (!request_.token_text) return false;
  const std::string_view text = request_.token_text(token);
  return std::ranges::any_of(settings_.dry_breakers, [&](const std::string& breaker) {
    return !breaker.empty() && text.find(breaker) != std::string_view::npos;
  });
}

// DRY: a token that would extend a repeat of earlier text is penalised, exponentially in the repeat's length.
void Sampler::add_repeat_penalties(std::vector<Adjustment>& adjustments) const {
  const int last = size() - 1;
  const int first = size() - std::min(size(), window_size(settings_.dry_window));
  int reach = 0;
  while (reach < longest_repeat && last - reach >= first && !breaks_repeats(history_[last - reach])) ++reach;
  const int shortest = std::max(settings_.dry_allowed_length, 1);
  if (reach < shortest) return;

  const auto start = std::ssize(adjustments);
  for (int end = first; end < last; ++end) {
    int length = 0;
    while (length < reach && end - length >= first && history_[end - length] == history_[last - length]) ++length;
    if (length < shortest || breaks_repeats(history_[end + 1])) continue;
    const auto excess = static_cast<float>(length - settings_.dry_allowed_length);
    const float penalty = settings_.dry_multiplier * std::pow(settings_.dry_base, excess);
    adjustments.push_back({.token = history_[end + 1], .bias = -std::min(penalty, greatest_repeat_penalty)});
  }
  // Only a token's longest repeat counts.
  const std::span found = std::span(adjustments).subspan(start);
  std::ranges::sort(found, {}, [](const Adjustment& entry) { return std::pair(entry.token, entry.bias); });
  adjustments.resize(adjustments.size() - std::ranges::unique(found, {}, &Adjustment::token).size());
  merge(adjustments, start);
}

Draw Sampler::draw(std::vector<Adjustment>& storage) const {
  storage.clear();
  for (const Count& entry : counts_) {
    const float presence = entry.generated > 0 ? settings_.presence_penalty : 0;
    storage.push_back({.token = entry.token,
                       .penalty = entry.recent > 0 ? settings_.repetition_penalty : 1,
                       .bias = -presence - settings_.frequency_penalty * static_cast<float>(entry.generated)});
  }
  if (settings_.dry_multiplier > 0) add_repeat_penalties(storage);

  const auto next_bans = std::ranges::equal_range(bans_, size(), {}, &Ban::position);
  // Of more distinct tokens than a Draw can hold, the rarest, which have the highest ids, go unpenalised.
  const size_t penalties = std::min(storage.size(), max_adjustments - biases_.size() - next_bans.size());
  storage.resize(penalties);
  storage.insert(storage.end(), biases_.begin(), biases_.end());
  if (!next_bans.empty()) {
    for (const Ban& entry : next_bans) storage.push_back({.token = entry.token, .bias = banned});
    std::ranges::stable_sort(storage, {}, &Adjustment::token);
    combine(storage);
  } else {
    merge(storage, penalties);
  }

  const bool excludes_top = noise_uniform(settings_.seed, size(), xtc_stream) < settings_.xtc_probability;
  return {.temperature = settings_.temperature,
          .top_k = settings_.top_k,
          .top_p = settings_.top_p,
          .min_p = settings_.min_p,
          .xtc_threshold = excludes_top ? settings_.xtc_threshold : 0,
          .seed = settings_.seed,
          .position = size(),
          .adjustments = storage,
          .top_token_count = request_.top_token_count};
}

}  // namespace pergola
