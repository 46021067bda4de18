#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "engine/cache/files.h"
#include "engine/cache/tree.h"
#include "model/model.h"

namespace pergola {

struct SpillPolicy {
  size_t host_bytes = 0;
  double prefill_tokens_per_second = 0;
};

// Moves the entries' bytes between the devices, host memory and files, and keeps each within its limit by evicting the
// least valuable. An entry with no copy left is erased from the tree.
class CacheStore {
 public:
  // Adds the entries of `files`, which may be null, to the tree.
  CacheStore(const Model& model, CacheTree& tree, const SpillPolicy& policy, std::unique_ptr<CacheFiles> files);

  int free_pages() const { return static_cast<int>(free_[0].size()); }
  size_t host_bytes() const { return host_bytes_; }
  size_t disk_bytes() const { return disk_bytes_; }

  // There must be `count` pages that are free or without users.
  void free_up_pages(int count);
  // Each takes a free page. `fetch` returns false if the page's file is torn.
  void place(CacheEntry& page);
  bool fetch(CacheEntry& page);
  // Drops the copies of a page that is about to grow.
  void invalidate(CacheEntry& page);

  // Returns false if the entry's file is torn.
  bool load(const CacheEntry& entry, const Record& destination) const;
  // Erases the snapshot if there is no room for it anywhere.
  void save(CacheEntry& snapshot, const Record& source);
  void erase(CacheEntry& entry);

  // Work for idle moments, one entry at a time. Each returns whether it did any.
  bool spill_ahead();
  bool write_file();

 private:
  using Ranking = std::span<CacheEntry* const>;

  void adopt_files();
  std::vector<int>& free_list(const CacheEntry& entry) { return free_[entry.is_page() ? 0 : 1]; }
  size_t byte_count(const CacheEntry& entry) const { return entry.is_page() ? page_bytes_ : snapshot_bytes_; }
  Record record(const CacheEntry& entry) const;
  bool is_worth_spilling(const CacheEntry& entry) const;
  // `lesser` are the entries that may be evicted for this one's sake, in order.
  bool copy_to_host(CacheEntry& entry, const Record& source, Ranking lesser);
  void evict_from_devices(CacheEntry::Kind kind, size_t free_count, Ranking ranking);
  void drop_device_copy(CacheEntry& entry);
  void drop_host_copy(CacheEntry& entry);
  void drop_file(CacheEntry& entry);
  void erase_if_gone(CacheEntry& entry);

  const Model& model_;
  CacheTree& tree_;
  size_t page_bytes_;
  size_t snapshot_bytes_;
  std::array<std::vector<int>, 2> free_;  // Pages, then snapshots.
  size_t host_limit_;
  int least_spilled_tokens_;  // A snapshot that saves fewer is quicker to compute again than to copy.
  size_t host_bytes_ = 0;
  std::unique_ptr<CacheFiles> files_;
  size_t disk_bytes_ = 0;
};

}  // namespace pergola
