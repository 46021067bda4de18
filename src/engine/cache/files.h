#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

#include "engine/cache/entry.h"

namespace pergola {

// What a file says of its entry.
struct CacheFile {
  uint64_t id = 0;
  uint64_t parent_id = 0;
  CacheEntry::Kind kind = CacheEntry::Kind::page;
  int start = 0;
  std::vector<Token> tokens;
};

// The cache's folder for one model and layout: a checksummed file for each entry, readable by the user alone.
class CacheFiles {
 public:
  // Makes the folder for `key` under `directory`, and trims the other keys' to half of `limit`. Throws an Error if the
  // folder cannot be had, or another process has it.
  CacheFiles(const std::filesystem::path& directory, std::string_view key, size_t limit);
  CacheFiles(const CacheFiles&) = delete;
  CacheFiles& operator=(const CacheFiles&) = delete;
  ~CacheFiles();

  // What the other keys' folders leave.
  size_t limit() const { return limit_; }
  static size_t file_bytes(size_t payload_bytes);

  // Removes the files whose headers are torn or foreign.
  std::vector<CacheFile> list() const;
  // Both return false, and leave no file, if they fail.
  bool write(const CacheEntry& entry, std::span<const std::byte> payload) const;
  bool read(uint64_t id, std::span<std::byte> payload) const;
  void remove(uint64_t id) const;

 private:
  std::filesystem::path path(uint64_t id) const;

  uint64_t key_;
  std::filesystem::path folder_;
  size_t limit_;
  int lock_ = -1;
};

}  // namespace pergola
