#pragma once

#include <xxhash.h>

#include <memory>
#include <mutex>
#include <random>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace pergola {

// Remembers what was made from recently seen texts, without keeping the texts. Safe to share between threads. Entries
// live in two generations: when the young one has cost `capacity`, the old one is dropped.
template <typename Result>
class RecentCache {
 public:
  explicit RecentCache(size_t capacity) : capacity_(capacity) {}

  // `make` returns a pointer to the result, and runs outside the lock.
  template <typename Make>
  std::shared_ptr<const Result> get(std::string_view text, size_t cost, const Make& make) {
    const XXH128_hash_t hash = XXH3_128bits_withSeed(text.data(), text.size(), seed_);
    const Key key{hash.low64, hash.high64};
    std::shared_ptr<const Result> result;
    std::unique_lock lock(mutex_);
    if (const auto found = young_.find(key); found != young_.end()) return found->second;
    if (const auto found = old_.find(key); found != old_.end()) {
      result = found->second;
    } else {
      lock.unlock();
      result = make();
      lock.lock();
    }
    if (young_cost_ > capacity_) {
      old_ = std::exchange(young_, {});
      young_cost_ = 0;
    }
    if (young_.emplace(key, result).second) young_cost_ += cost;
    return result;
  }

 private:
  using Key = std::pair<uint64_t, uint64_t>;
  struct KeyHash {
    size_t operator()(const Key& key) const { return key.first; }
  };

  size_t capacity_;
  uint64_t seed_ = std::random_device()();
  std::mutex mutex_;
  size_t young_cost_ = 0;
  std::unordered_map<Key, std::shared_ptr<const Result>, KeyHash> young_, old_;
};

}  // namespace pergola
