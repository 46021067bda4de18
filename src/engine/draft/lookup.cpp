#include "engine/draft/lookup.h"

#include <algorithm>
#include <bit>

namespace pergola {
namespace {

constexpr int chain_limit = 6;
constexpr int copy_strength = 8;
// An edit, or a line number that the copy leaves out, ends a copy that soon resumes nearby.
constexpr int resume_reach = 32;
constexpr int resume_bonus = 3;

int matching_tokens(std::span<const Token> tokens, int source) {
  const int limit = std::min(source, LookupIndex::max_strength);
  int length = 0;
  while (length < limit && tokens[source - 1 - length] == tokens[tokens.size() - 1 - length]) ++length;
  return length;
}

}  // namespace

LookupIndex::LookupIndex(std::span<const Token> prompt, int capacity) {
  const size_t likely_size = std::min<size_t>(capacity, prompt.size() + 16384);
  for (Table& table : tables_) {
    table.latest.resize(std::bit_ceil(likely_size));
    table.earlier.reserve(capacity);
  }
  extend(prompt);
}

size_t LookupIndex::bucket(std::span<const Token> tokens, int end, int order) const {
  uint64_t hash = 0;
  for (const Token token : tokens.subspan(end - order, order)) {
    hash = (hash + static_cast<uint32_t>(token)) * 0x9E3779B97F4A7C15ULL;
  }
  return (hash >> 32) & (tables_[0].latest.size() - 1);
}

// Place 0 follows nothing, and so ends the chains.
void LookupIndex::extend(std::span<const Token> tokens) {
  for (size_t index = 0; index < orders.size(); ++index) {
    Table& table = tables_[index];
    table.earlier.resize(std::max(table.earlier.size(), tokens.size()));
    for (int place = std::max(indexed_, orders[index]); place < std::ssize(tokens); ++place) {
      int32_t& latest = table.latest[bucket(tokens, place, orders[index])];
      table.earlier[place] = latest;
      latest = place;
    }
  }
  indexed_ = static_cast<int>(tables_[0].earlier.size());
}

std::array<Echo, 2> LookupIndex::find(std::span<const Token> tokens, int firm_size) {
  extend(tokens.first(firm_size));
  const int size = static_cast<int>(tokens.size());
  std::array<Echo, 2> best;
  const auto consider = [&](int source, int bonus) {
    if (source <= 0 || source >= size || tokens[source] < 0) return;
    const int length = matching_tokens(tokens, source);
    const Echo echo{source, length > 0 ? std::min(length + bonus, max_strength) : 0};
    const bool goes_on_alike = best[0].strength > 0 && tokens[best[0].source] == tokens[source];
    if (echo.strength > best[0].strength) {
      if (!goes_on_alike) best[1] = best[0];
      best[0] = echo;
    } else if (!goes_on_alike && echo.strength > best[1].strength) {
      best[1] = echo;
    }
  };

  const int since_copy = size - copy_size_;
  if (copy_source_ > 0 && since_copy < 2 * resume_reach) {
    consider(copy_source_ + since_copy, resume_bonus);
    if (best[0].strength == max_strength) {
      copy_source_ = best[0].source;
      copy_size_ = size;
      return best;
    }
    for (int source = copy_source_; source < copy_source_ + since_copy + resume_reach; ++source) {
      consider(source, resume_bonus);
    }
  }
  for (size_t index = 0; index < orders.size(); ++index) {
    if (size < orders[index] || best[1].strength >= orders[index]) continue;
    int source = tables_[index].latest[bucket(tokens, size, orders[index])];
    for (int step = 0; step < chain_limit && source > 0; ++step, source = tables_[index].earlier[source]) {
      consider(source, 0);
    }
  }
  if (best[0].strength >= copy_strength) {
    copy_source_ = best[0].source;
    copy_size_ = size;
  }
  return best;
}

}  // namespace pergola
