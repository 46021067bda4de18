#include "text/loop_guard.h"

#include <algorithm>

namespace pergola {
namespace {

constexpr size_t answer_allowance = 16;
constexpr size_t least_rounds = 4;
constexpr size_t longest_period = 4096;
constexpr size_t checks_per_window = 8;

}  // namespace

bool LoopGuard::push(Token token, bool thinking) {
  if (window_ <= 0) return false;
  if (thinking != thinking_) tokens_.clear();
  thinking_ = thinking;
  tokens_.push_back(token);

  const size_t length = window_ * (thinking ? 1 : answer_allowance);
  const size_t interval = std::max<size_t>(length / checks_per_window, 1);
  if (tokens_.size() < length || tokens_.size() % interval != 0 || !repeats(length)) return false;
  tokens_.clear();
  return true;
}

// The Z algorithm, run backwards from the last token: matches_[period] is how far the text agrees with itself at that
// distance.
bool LoopGuard::repeats(size_t length) {
  const size_t size = tokens_.size();
  const auto back = tokens_.rbegin();
  matches_.assign(std::min(size / least_rounds, longest_period) + 1, 0);
  size_t known_start = 0;
  size_t known_end = 0;
  for (size_t period = 1; period < matches_.size(); ++period) {
    size_t match = period < known_end ? std::min<size_t>(matches_[period - known_start], known_end - period) : 0;
    while (period + match < size &&
           back[static_cast<ptrdiff_t>(match)] == back[static_cast<ptrdiff_t>(period + match)]) {
      ++match;
    }
    if (period + match >= std::max(length, least_rounds * period)) return true;
    matches_[period] = static_cast<uint32_t>(match);
    if (period + match > known_end) {
      known_start = period;
      known_end = period + match;
    }
  }
  return false;
}

}  // namespace pergola
