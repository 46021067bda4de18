#include "engine/draft/lookup.h"

#include <algorithm>
#include <bit>

#include "backend/layout.h"

namespace pergola {
namespace {

constexpr int chain_limit = 6;
// An edit, or a line number that the copy leaves out, ends a copy that soon resumes nearby.
constexpr int resume_reach = 32;
constexpr int resume_bonus = 3;
constexpr int longest_edit = 8;

// How many of the tokens before `source` are the last of `tail`.
int matching_tokens(std::span<const Token> tokens, int source, std::span<const Token> tail) {
  const int limit = std::min({source, LookupIndex::max_strength, static_cast<int>(tail.size())});
  int length = 0;
  while (length < limit && tokens[source - 1 - length] == tail[tail.size() - 1 - length]) ++length;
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

size_t LookupIndex::bucket(std::span<const Token> run) const {
  uint64_t hash = 0;
  for (const Token token : run) {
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
      int32_t& latest = table.latest[bucket(tokens.subspan(place - orders[index], orders[index]))];
      table.earlier[place] = latest;
      latest = place;
    }
  }
  indexed_ = static_cast<int>(tables_[0].earlier.size());
}

std::array<Echo, 2> LookupIndex::find(std::span<const Token> tokens, int firm_size) {
  extend(tokens.first(firm_size));
  const std::array<Echo, 2> best = follow(tokens, {});
  if (best[0].strength >= copy_strength) {
    if (copy_source_ > 0) note_edit(tokens, firm_size, best[0].source);
    copy_source_ = best[0].source;
    copy_size_ = static_cast<int>(tokens.size());
  }
  return best;
}

std::array<Echo, 2> LookupIndex::follow(std::span<const Token> tokens, std::span<const Token> path) const {
  std::array<Token, max_strength + max_tree_rows> storage;
  const auto drafts =
      std::ranges::copy(tokens.last(std::min<size_t>(tokens.size(), max_strength)), storage.begin()).out;
  const std::span<const Token> tail(storage.begin(), std::ranges::copy(path, drafts).out);

  std::array<Echo, 2> best;
  const auto is_source = [&](int source) { return source > 0 && source < std::ssize(tokens) && tokens[source] >= 0; };
  const auto offer = [&](const Echo& echo) {
    const bool goes_on_alike = best[0].strength > 0 && tokens[best[0].source] == tokens[echo.source];
    if (echo.strength > best[0].strength) {
      if (!goes_on_alike) best[1] = best[0];
      best[0] = echo;
    } else if (!goes_on_alike && echo.strength > best[1].strength) {
      best[1] = echo;
    }
  };
  const auto consider = [&](int source, int bonus) {
    const int length = is_source(source) ? matching_tokens(tokens, source, tail) : 0;
    if (length > 0) offer({source, std::min(length + bonus, max_strength)});
  };

  const int since_copy = static_cast<int>(tokens.size() + path.size()) - copy_size_;
  if (copy_source_ > 0 && since_copy < 2 * resume_reach) {
    const int in_step = copy_source_ + since_copy;
    consider(in_step, resume_bonus);
    if (best[0].strength == max_strength) return best;
    // The last token may have taken the place of one other.
    if (is_source(in_step) && matching_tokens(tokens, in_step - 1, tail.first(tail.size() - 1)) >= copy_strength) {
      offer({in_step, resume_bonus + 1});
    }
    for (int source = copy_source_; source < in_step + resume_reach; ++source) consider(source, resume_bonus);
  }
  for (size_t index = 0; index < orders.size(); ++index) {
    if (std::ssize(tail) < orders[index] || best[1].strength >= orders[index]) continue;
    int source = tables_[index].latest[bucket(tail.last(orders[index]))];
    for (int step = 0; step < chain_limit && source > 0; ++step, source = tables_[index].earlier[source]) {
      consider(source, 0);
    }
  }
  return best;
}

// What lies between the last copy and this one, less the start and the end that source and copy share.
void LookupIndex::note_edit(std::span<const Token> tokens, int firm_size, int resumed_source) {
  Edit edit{copy_source_, resumed_source, copy_size_, static_cast<int>(tokens.size())};
  const auto has_both = [&] { return edit.source < edit.source_end && edit.copy < edit.copy_end; };
  for (; has_both() && tokens[edit.source] == tokens[edit.copy]; ++edit.source) ++edit.copy;
  for (; has_both() && tokens[edit.source_end - 1] == tokens[edit.copy_end - 1]; --edit.source_end) --edit.copy_end;
  const auto [shorter, longer] = std::minmax({edit.source_end - edit.source, edit.copy_end - edit.copy});
  if (shorter < 0 || longer == 0 || longer > longest_edit || std::max(edit.source_end, edit.copy_end) > firm_size)
    return;
  std::shift_right(edits_.begin(), edits_.end(), 1);
  edits_[0] = edit;
}

std::optional<Rewrite> LookupIndex::rewrite_at(std::span<const Token> tokens, int source) const {
  for (const Edit& edit : edits_) {
    const int skipped = edit.source_end - edit.source;
    if (edit.source == 0 || source + skipped >= std::ssize(tokens)) continue;
    // An insertion is known by the token before it.
    const bool recurs = skipped == 0
                            ? tokens[source - 1] == tokens[edit.source - 1]
                            : std::ranges::equal(tokens.subspan(source, skipped), tokens.subspan(edit.source, skipped));
    if (recurs) return Rewrite{tokens.subspan(edit.copy, edit.copy_end - edit.copy), skipped};
  }
  return std::nullopt;
}

}  // namespace pergola
