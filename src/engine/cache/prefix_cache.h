#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/cache/store.h"
#include "engine/cache/tree.h"
#include "engine/engine.h"

namespace pergola {

// The pages of a running request. It alone writes to those that are not yet full.
struct Lease {
  uint64_t owner = 0;  // If not 0, the request shares nothing with others.
  std::vector<CacheEntry*> entries;
  std::vector<int32_t> pages;
};

struct Resumption {
  int length = 0;  // Tokens that need no computing.
  int common = 0;  // Where the tokens part from all that the cache has seen.
};

// The pool of pages, and all that finished and running requests have left in it.
class PrefixCache {
 public:
  PrefixCache(const Model& model, const SpillPolicy& policy, std::unique_ptr<CacheFiles> files);

  bool needs_snapshots() const { return tree_.needs_snapshots(); }
  int cached_length(std::span<const Token> tokens, uint64_t owner) { return tree_.find(tokens, owner).length; }

  // Gives an empty lease pages for `capacity` tokens, filled with as much of `tokens` as the cache has, and sets
  // `state` to match. Gives nothing if that would leave fewer than `spare_pages` for the running requests.
  std::optional<Resumption> acquire(Lease& lease, std::span<const Token> tokens, int capacity, int spare_pages,
                                    const Record& state);
  // Returns false if running requests hold all pages.
  bool grow(Lease& lease, int capacity);
  // Lets later requests resume after `tokens`, for which the pages and `state` must be final.
  void publish(Lease& lease, std::span<const Token> tokens, const Record& state);
  // If there is a snapshot right after `tokens`, counts it as used now and returns true.
  bool refresh(std::span<const Token> tokens, uint64_t owner = 0);
  void release(Lease& lease);
  void forget(uint64_t owner);

  // One piece of work for an idle moment. Returns whether there was any.
  bool tidy(bool write_files);
  CacheUsage usage() const;

 private:
  int available_pages() const { return model_.pools().page_count - pages_in_use_; }
  void pin(CacheEntry& page);
  void unpin(CacheEntry& page);
  void add_page(Lease& lease);
  CacheEntry* fetch_pages(Lease& lease);
  void sweep();

  const Model& model_;
  CacheTree tree_;
  CacheStore store_;
  int pages_in_use_ = 0;
  int snapshot_count_ = 0;
};

}  // namespace pergola
