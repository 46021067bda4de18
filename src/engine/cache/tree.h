#pragma once

#include <functional>
#include <list>
#include <span>
#include <vector>

#include "engine/cache/entry.h"

namespace pergola {

struct CacheMatch {
  int common = 0;              // Tokens that the cache has seen.
  int length = 0;              // Tokens that need no computing.
  CacheEntry* page = nullptr;  // Holds the last of those.
  CacheEntry* snapshot = nullptr;
};

// Which token sequences the cache knows, and what each entry is worth. Their bytes are CacheStore's concern.
class CacheTree {
 public:
  // `snapshot_bytes` is 0 for a model without recurrent state, which can resume anywhere.
  CacheTree(size_t page_bytes, size_t snapshot_bytes);

  bool needs_snapshots() const { return snapshot_bytes_ > 0; }
  CacheEntry& root() { return root_; }
  std::list<CacheEntry>& entries() { return entries_; }  // Parents come before their children.

  // Ages count calls of this: one for each request.
  void tick() { ++now_; }
  void touch(CacheEntry& entry) const { entry.last_used = now_; }

  CacheMatch find(std::span<const Token> tokens, uint64_t owner);

  CacheEntry& add_page(CacheEntry& parent, uint64_t owner);
  CacheEntry& add_snapshot(CacheEntry& page, int length);
  // Takes out an entry and all below it, calling `release` for each. They stay valid, marked `erased`, until `sweep`.
  void erase(CacheEntry& entry, const std::function<void(CacheEntry&)>& release);
  void sweep();

  // The entries that no request is using, the least valuable first. Value is the tokens of prefill that an entry
  // saves for each of its bytes, over the square of its age.
  std::vector<CacheEntry*> rank();

 private:
  CacheEntry& add(CacheEntry& parent);

  size_t page_bytes_;
  size_t snapshot_bytes_;
  uint64_t now_ = 0;
  uint64_t id_seed_;  // Ids name files, which outlive the process.
  uint64_t id_count_ = 0;
  bool has_erased_ = false;
  CacheEntry root_;
  std::list<CacheEntry> entries_;
};

}  // namespace pergola
