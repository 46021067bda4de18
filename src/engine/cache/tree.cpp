#include "engine/cache/tree.h"

#include <algorithm>
#include <random>
#include <ranges>
#include <tuple>
#include <utility>

#include "backend/layout.h"

namespace pergola {
namespace {

// The longest snapshot that can serve `page`'s tokens up to `limit`.
int covered_length(const CacheEntry& page, int limit) {
  int length = page.covered;
  for (const CacheEntry* child : page.children) {
    if (!child->is_page() && child->start <= limit) length = std::max(length, child->start);
  }
  return length;
}

}  // namespace

CacheTree::CacheTree(size_t page_bytes, size_t snapshot_bytes)
    : page_bytes_(page_bytes), snapshot_bytes_(snapshot_bytes) {
  std::random_device entropy;
  id_seed_ = std::uniform_int_distribution<uint64_t>()(entropy);
  root_.start = -page_tokens;
}

CacheMatch CacheTree::find(std::span<const Token> tokens, uint64_t owner) {
  CacheMatch match;
  const auto consider = [&](int length, CacheEntry* page, CacheEntry* snapshot) {
    // Of equals, a page that ends there can be continued without a copy.
    if (length > match.length || (length == match.length && length > 0 && page->end() == length)) {
      match = {.common = match.common, .length = length, .page = page, .snapshot = snapshot};
    }
  };
  std::vector<const CacheEntry*> matched = {&root_};
  while (!matched.empty()) {
    const CacheEntry* parent = matched.back();
    matched.pop_back();
    for (CacheEntry* page : parent->children) {
      if (!page->is_page() || page->owner != owner) continue;
      const auto same = std::ranges::mismatch(page->tokens, tokens.subspan(page->start)).in1 - page->tokens.begin();
      if (same == 0) continue;
      const int common = page->start + static_cast<int>(same);
      match.common = std::max(match.common, common);
      if (!needs_snapshots()) consider(common, page, nullptr);
      for (CacheEntry* child : page->children) {
        if (!child->is_page() && child->start <= common) consider(child->start, page, child);
      }
      if (same == page_tokens) matched.push_back(page);
    }
  }
  return match;
}

CacheEntry& CacheTree::add(CacheEntry& parent) {
  CacheEntry& entry = entries_.emplace_back();
  entry.id = random_bits(id_seed_, id_count_++);
  entry.parent = &parent;
  parent.children.push_back(&entry);
  touch(entry);
  return entry;
}

CacheEntry& CacheTree::add_page(CacheEntry& parent, uint64_t owner) {
  CacheEntry& page = add(parent);
  page.start = parent.start + page_tokens;
  page.owner = owner;
  return page;
}

CacheEntry& CacheTree::add_snapshot(CacheEntry& page, int length) {
  CacheEntry& snapshot = add(page);
  snapshot.kind = CacheEntry::Kind::snapshot;
  snapshot.start = length;
  snapshot.owner = page.owner;
  return snapshot;
}

void CacheTree::erase(CacheEntry& entry, const std::function<void(CacheEntry&)>& release) {
  if (entry.erased) return;
  std::erase(entry.parent->children, &entry);
  has_erased_ = true;
  std::vector<CacheEntry*> doomed = {&entry};
  while (!doomed.empty()) {
    CacheEntry& next = *doomed.back();
    doomed.pop_back();
    doomed.insert(doomed.end(), next.children.begin(), next.children.end());
    next.erased = true;
    release(next);
  }
}

void CacheTree::sweep() {
  if (std::exchange(has_erased_, false)) entries_.remove_if([](const CacheEntry& entry) { return entry.erased; });
}

std::vector<CacheEntry*> CacheTree::rank() {
  auto live = entries_ | std::views::filter([](const CacheEntry& entry) { return !entry.erased; });
  for (CacheEntry& entry : live) {
    entry.covered = covered_length(*entry.parent, entry.is_page() ? entry.start : entry.start - 1);
    entry.useful = !entry.is_page() || !needs_snapshots();
  }
  std::vector<CacheEntry*> ranking;
  for (CacheEntry& entry : std::views::reverse(live)) {
    entry.parent->useful |= entry.useful;
    const double tokens_per_byte = entry.is_page()
                                       ? page_tokens / static_cast<double>(page_bytes_)
                                       : (entry.start - entry.covered) / static_cast<double>(snapshot_bytes_);
    const auto age = static_cast<double>(now_ - entry.last_used + 1);
    entry.value = entry.useful ? tokens_per_byte / (age * age) : 0;
    if (entry.users == 0) ranking.push_back(&entry);
  }
  // A conversation's pages are equals, and go from its end.
  std::ranges::sort(ranking, {}, [](const CacheEntry* entry) { return std::tuple(entry->value, -entry->start); });
  return ranking;
}

}  // namespace pergola
