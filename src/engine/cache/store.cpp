#include "engine/cache/store.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <ranges>
#include <tuple>
#include <unordered_map>
#include <utility>

namespace pergola {
namespace {

// A turn of a conversation takes about so many.
constexpr int ready_snapshots = 3;
constexpr double spill_bytes_per_second = 3e9;  // Into memory that has not been touched before.
constexpr double most_tokens_per_byte = 4e-6;   // Predictions of prefill overshoot for very small models.

}  // namespace

CacheStore::CacheStore(const Model& model, CacheTree& tree, const SpillPolicy& policy,
                       std::unique_ptr<CacheFiles> files)
    : model_(model),
      tree_(tree),
      page_bytes_(model.page(0).byte_count()),
      snapshot_bytes_(model.slot_state(0, 0).byte_count()),
      host_limit_(policy.host_bytes),
      least_spilled_tokens_(
          static_cast<int>(static_cast<double>(snapshot_bytes_) *
                           std::min(policy.prefill_tokens_per_second / spill_bytes_per_second, most_tokens_per_byte))),
      files_(std::move(files)) {
  for (int index = model.pools().page_count; index-- > 0;) free_[0].push_back(index);
  for (int index = model.pools().snapshot_count; index-- > 0;) free_[1].push_back(index);
  if (files_) adopt_files();
}

void CacheStore::adopt_files() {
  std::vector<CacheFile> files = files_->list();
  std::ranges::sort(files, {}, &CacheFile::start);
  std::unordered_map<uint64_t, CacheEntry*> pages = {{tree_.root().id, &tree_.root()}};
  for (CacheFile& file : files) {
    const bool is_page = file.kind == CacheEntry::Kind::page;
    const size_t bytes = CacheFiles::file_bytes(is_page ? page_bytes_ : snapshot_bytes_);
    const auto parent = pages.find(file.parent_id);
    const bool follows =
        parent != pages.end() && (is_page ? file.start == parent->second->start + page_tokens
                                          : file.start > parent->second->start && file.start <= parent->second->end());
    if (!follows || disk_bytes_ + bytes > files_->limit()) {
      files_->remove(file.id);
      continue;
    }
    CacheEntry& entry = is_page ? tree_.add_page(*parent->second, 0) : tree_.add_snapshot(*parent->second, file.start);
    entry.id = file.id;
    entry.on_disk = true;
    disk_bytes_ += bytes;
    if (is_page) {
      entry.tokens = std::move(file.tokens);
      pages[entry.id] = &entry;
    }
  }
}

Record CacheStore::record(const CacheEntry& entry) const {
  return entry.is_page() ? model_.page(entry.device_index) : model_.snapshot_state(entry.device_index);
}

bool CacheStore::is_worth_spilling(const CacheEntry& entry) const {
  return entry.useful && (entry.is_page() || entry.start - entry.covered >= least_spilled_tokens_);
}

void CacheStore::drop_device_copy(CacheEntry& entry) {
  if (entry.device_index >= 0) free_list(entry).push_back(std::exchange(entry.device_index, -1));
}

void CacheStore::drop_host_copy(CacheEntry& entry) {
  if (entry.host) host_bytes_ -= byte_count(entry);
  entry.host.reset();
}

void CacheStore::drop_file(CacheEntry& entry) {
  if (!std::exchange(entry.on_disk, false)) return;
  files_->remove(entry.id);
  disk_bytes_ -= CacheFiles::file_bytes(byte_count(entry));
}

void CacheStore::invalidate(CacheEntry& page) {
  drop_host_copy(page);
  drop_file(page);
}

void CacheStore::erase(CacheEntry& entry) {
  tree_.erase(entry, [this](CacheEntry& erased) {
    drop_device_copy(erased);
    invalidate(erased);
  });
}

void CacheStore::erase_if_gone(CacheEntry& entry) {
  if (entry.device_index < 0 && !entry.host && !entry.on_disk) erase(entry);
}

bool CacheStore::copy_to_host(CacheEntry& entry, const Record& source, Ranking lesser) {
  const size_t bytes = byte_count(entry);
  if (bytes > host_limit_) return false;
  for (CacheEntry* victim : lesser) {
    if (host_bytes_ + bytes <= host_limit_) break;
    if (!victim->host || victim->device_index >= 0) continue;
    drop_host_copy(*victim);
    erase_if_gone(*victim);
  }
  if (entry.erased || host_bytes_ + bytes > host_limit_) return false;
  entry.host = map_memory(bytes);
  if (!entry.host) return false;
  host_bytes_ += bytes;
  source.download({entry.host.get(), bytes});
  return true;
}

void CacheStore::evict_from_devices(CacheEntry::Kind kind, size_t free_count, Ranking ranking) {
  for (size_t rank = 0; rank < ranking.size(); ++rank) {
    CacheEntry& entry = *ranking[rank];
    if (entry.kind != kind || entry.device_index < 0) continue;
    if (free_list(entry).size() >= free_count) break;
    if (!entry.host && is_worth_spilling(entry)) copy_to_host(entry, record(entry), ranking.first(rank));
    drop_device_copy(entry);
    erase_if_gone(entry);
  }
}

void CacheStore::free_up_pages(int count) {
  if (free_pages() < count) evict_from_devices(CacheEntry::Kind::page, count, tree_.rank());
}

void CacheStore::place(CacheEntry& page) {
  page.device_index = free_list(page).back();
  free_list(page).pop_back();
}

bool CacheStore::fetch(CacheEntry& page) {
  if (!load(page, model_.page(free_list(page).back()))) return false;
  place(page);
  drop_host_copy(page);
  return true;
}

bool CacheStore::load(const CacheEntry& entry, const Record& destination) const {
  const size_t bytes = byte_count(entry);
  if (entry.device_index >= 0) {
    destination.copy_from(record(entry));
  } else if (entry.host) {
    destination.upload({entry.host.get(), bytes});
  } else {
    const auto buffer = std::make_unique_for_overwrite<std::byte[]>(bytes);
    if (!files_->read(entry.id, {buffer.get(), bytes})) {
      spdlog::warn("a file of the prompt cache is damaged: its tokens will be read again");
      return false;
    }
    destination.upload({buffer.get(), bytes});
  }
  return true;
}

void CacheStore::save(CacheEntry& snapshot, const Record& source) {
  if (free_list(snapshot).empty()) {
    std::vector<CacheEntry*> ranking = tree_.rank();
    std::erase(ranking, &snapshot);
    evict_from_devices(CacheEntry::Kind::snapshot, 1, ranking);
    if (free_list(snapshot).empty()) {
      if (!copy_to_host(snapshot, source, ranking)) erase(snapshot);
      return;
    }
  }
  place(snapshot);
  record(snapshot).copy_from(source);
}

// Copies to the host the snapshots that will be evicted next, so that no request has to wait for that.
bool CacheStore::spill_ahead() {
  auto ready = std::ssize(free_[1]);
  if (ready >= ready_snapshots) return false;
  const std::vector<CacheEntry*> ranking = tree_.rank();
  for (size_t rank = 0; rank < ranking.size() && ready < ready_snapshots; ++rank) {
    CacheEntry& entry = *ranking[rank];
    if (entry.is_page() || entry.device_index < 0) continue;
    if (!entry.host && is_worth_spilling(entry))
      return copy_to_host(entry, record(entry), Ranking(ranking).first(rank));
    ++ready;
  }
  return false;
}

bool CacheStore::write_file() {
  if (!files_) return false;
  const std::vector<CacheEntry*> ranking = tree_.rank();
  const auto wanted = std::ranges::find_if(std::views::reverse(ranking), [this](const CacheEntry* entry) {
    return !entry->on_disk && entry->useful && entry->owner == 0 &&
           (entry->parent->on_disk || entry->parent == &tree_.root());
  });
  if (wanted == ranking.rend()) return false;
  CacheEntry& entry = **wanted;
  const size_t bytes = byte_count(entry);
  const auto fits = [&] { return disk_bytes_ + CacheFiles::file_bytes(bytes) <= files_->limit(); };
  // Only what is clearly worth less makes way, or two entries could displace each other for ever.
  for (CacheEntry* victim : ranking) {
    if (fits() || 2 * victim->value >= std::min(entry.value, entry.parent->on_disk ? entry.parent->value : entry.value))
      break;
    drop_file(*victim);
    erase_if_gone(*victim);
  }
  if (entry.erased || !fits()) return false;

  std::unique_ptr<std::byte[]> buffer;
  if (!entry.host) {
    buffer = std::make_unique_for_overwrite<std::byte[]>(bytes);
    record(entry).download({buffer.get(), bytes});
  }
  entry.on_disk = files_->write(entry, {entry.host ? entry.host.get() : buffer.get(), bytes});
  if (!entry.on_disk) {
    spdlog::warn("cannot write to the prompt cache's folder: is the disk full?");
    return false;
  }
  disk_bytes_ += CacheFiles::file_bytes(bytes);
  return true;
}

}  // namespace pergola
