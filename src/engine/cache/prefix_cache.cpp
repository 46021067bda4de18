#include "engine/cache/prefix_cache.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace pergola {

PrefixCache::PrefixCache(const Model& model, const SpillPolicy& policy, std::unique_ptr<CacheFiles> files)
    : model_(model),
      tree_(model.page(0).byte_count(), model.is_recurrent() ? model.slot_state(0, 0).byte_count() : 0),
      store_(model, tree_, policy, std::move(files)) {
  sweep();
}

void PrefixCache::pin(CacheEntry& page) {
  if (page.users++ == 0) ++pages_in_use_;
}

void PrefixCache::unpin(CacheEntry& page) {
  if (--page.users == 0) --pages_in_use_;
}

void PrefixCache::sweep() {
  tree_.sweep();
  snapshot_count_ =
      static_cast<int>(std::ranges::count(tree_.entries(), CacheEntry::Kind::snapshot, &CacheEntry::kind));
}

void PrefixCache::add_page(Lease& lease) {
  CacheEntry& page = tree_.add_page(lease.entries.empty() ? tree_.root() : *lease.entries.back(), lease.owner);
  pin(page);
  store_.place(page);
  lease.entries.push_back(&page);
  lease.pages.push_back(page.device_index);
}

std::optional<Resumption> PrefixCache::acquire(Lease& lease, std::span<const Token> tokens, int capacity,
                                               int spare_pages, const Record& state) {
  while (true) {
    const CacheMatch match = tree_.find(tokens, lease.owner);
    for (CacheEntry* page = match.page; page != nullptr && page->parent != nullptr; page = page->parent) {
      lease.entries.push_back(page);
    }
    std::ranges::reverse(lease.entries);
    // The last page is copied, unless it is full or nobody needs what would be written over.
    const bool copies = match.length % page_tokens != 0 && (match.page->users > 0 || match.page->end() > match.length);
    const int new_pages = divide_up(capacity, page_tokens) - static_cast<int>(lease.entries.size()) + (copies ? 1 : 0);
    if (new_pages + std::ranges::count(lease.entries, 0, &CacheEntry::users) + spare_pages > available_pages()) {
      lease.entries.clear();
      return std::nullopt;
    }

    tree_.tick();
    for (CacheEntry* page : lease.entries) pin(*page);
    if (match.snapshot != nullptr) tree_.touch(*match.snapshot);
    // The state comes first, for making room may evict its snapshot.
    CacheEntry* torn = match.snapshot != nullptr && !store_.load(*match.snapshot, state) ? match.snapshot : nullptr;
    if (match.snapshot == nullptr) state.clear();
    if (torn == nullptr) {
      store_.free_up_pages(new_pages +
                           static_cast<int>(std::ranges::count(lease.entries, -1, &CacheEntry::device_index)));
      torn = fetch_pages(lease);
    }
    if (torn != nullptr) {
      for (CacheEntry* page : std::exchange(lease.entries, {})) unpin(*page);
      lease.pages.clear();
      store_.erase(*torn);
      sweep();
      continue;
    }

    for (CacheEntry* page : lease.entries) tree_.touch(*page);
    if (copies) {
      lease.entries.pop_back();
      lease.pages.pop_back();
      add_page(lease);
      model_.page(lease.pages.back()).copy_from(model_.page(match.page->device_index));
      lease.entries.back()->tokens.assign(tokens.begin() + match.page->start, tokens.begin() + match.length);
      unpin(*match.page);
    }
    grow(lease, capacity);
    sweep();
    return Resumption{.length = match.length, .common = match.common};
  }
}

// Returns the page that could not be read, if any.
CacheEntry* PrefixCache::fetch_pages(Lease& lease) {
  for (CacheEntry* page : lease.entries) {
    if (page->device_index < 0 && !store_.fetch(*page)) return page;
    lease.pages.push_back(page->device_index);
  }
  return nullptr;
}

bool PrefixCache::grow(Lease& lease, int capacity) {
  const int missing = divide_up(capacity, page_tokens) - static_cast<int>(lease.pages.size());
  if (missing <= 0) return true;
  if (missing > available_pages()) return false;
  if (missing > store_.free_pages()) {
    store_.free_up_pages(missing);
    sweep();
  }
  for (int count = 0; count < missing; ++count) add_page(lease);
  return true;
}

void PrefixCache::publish(Lease& lease, std::span<const Token> tokens, const Record& state) {
  const int length = static_cast<int>(tokens.size());
  if (length == 0) return;
  for (CacheEntry* page : lease.entries) {
    const int end = std::min(length, page->start + page_tokens);
    if (page->end() >= end) continue;
    store_.invalidate(*page);
    page->tokens.assign(tokens.begin() + page->start, tokens.begin() + end);
  }
  if (!needs_snapshots() || refresh(tokens, lease.owner)) return;
  store_.save(tree_.add_snapshot(*lease.entries[(length - 1) / page_tokens], length), state);
  sweep();
}

bool PrefixCache::refresh(std::span<const Token> tokens, uint64_t owner) {
  const CacheMatch match = tree_.find(tokens, owner);
  if (match.snapshot == nullptr || match.length < std::ssize(tokens)) return false;
  for (CacheEntry* entry = match.snapshot; entry != nullptr; entry = entry->parent) tree_.touch(*entry);
  return true;
}

void PrefixCache::release(Lease& lease) {
  for (CacheEntry* page : std::views::reverse(lease.entries)) {
    tree_.touch(*page);
    unpin(*page);
    if (page->tokens.empty()) store_.erase(*page);
  }
  lease.entries.clear();
  lease.pages.clear();
  sweep();
}

void PrefixCache::forget(uint64_t owner) {
  for (CacheEntry& entry : tree_.entries()) {
    if (entry.owner == owner) store_.erase(entry);
  }
  sweep();
}

bool PrefixCache::tidy(bool write_files) {
  const bool worked = store_.spill_ahead() || (write_files && store_.write_file());
  sweep();
  return worked;
}

CacheUsage PrefixCache::usage() const {
  return {.pages_in_use = pages_in_use_,
          .pages_cached = available_pages() - store_.free_pages(),
          .pages_free = store_.free_pages(),
          .snapshots = snapshot_count_,
          .host_bytes = store_.host_bytes(),
          .disk_bytes = store_.disk_bytes()};
}

}  // namespace pergola
