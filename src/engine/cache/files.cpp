#include "engine/cache/files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>
#include <system_error>

#include "backend/layout.h"
#include "core/error.h"

namespace pergola {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view folder_prefix = "pergola-";
constexpr std::string_view extension = ".entry";
// Raise it when this header, or a back end's order of bytes in a page or a state, changes. Older files are misses.
constexpr uint64_t format_version = 1;

struct Header {
  uint64_t version = format_version;
  uint64_t key = 0;
  uint64_t id = 0;
  uint64_t parent_id = 0;
  int32_t is_page = 0;
  int32_t start = 0;
  uint64_t token_count = 0;
  std::array<Token, page_tokens> tokens = {};
  uint64_t payload_checksum = 0;
  uint64_t checksum = 0;  // Of all the above.

  uint64_t expected_checksum() const { return XXH3_64bits(this, offsetof(Header, checksum)); }
};

std::optional<Header> read_header(std::ifstream& file, uint64_t key) {
  Header header;
  file.read(reinterpret_cast<char*>(&header), sizeof(header));
  const bool sound = file && header.checksum == header.expected_checksum() && header.version == format_version &&
                     header.key == key && header.token_count <= page_tokens;
  return sound ? std::optional(header) : std::nullopt;
}

// An open descriptor, or -1 if another process holds the folder.
int lock_folder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0 || flock(descriptor, LOCK_EX | LOCK_NB) == 0) return descriptor;
  close(descriptor);
  return -1;
}

// Removes the oldest entries of the folders that nobody holds, and returns the bytes that are left in those.
size_t trim_idle_folders(const fs::path& directory, size_t limit) {
  std::vector<std::pair<fs::file_time_type, fs::directory_entry>> files;
  size_t bytes = 0;
  for (const fs::directory_entry& folder : fs::directory_iterator(directory)) {
    const int lock = folder.path().filename().string().starts_with(folder_prefix) ? lock_folder(folder) : -1;
    if (lock < 0) continue;
    close(lock);
    for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
      if (file.path().extension() != extension) continue;
      files.emplace_back(file.last_write_time(), file);
      bytes += file.file_size();
    }
  }
  std::ranges::sort(files);
  for (const auto& [time, file] : files) {
    if (bytes <= limit) break;
    bytes -= file.file_size();
    fs::remove(file);
  }
  return bytes;
}

}  // namespace

CacheFiles::CacheFiles(const fs::path& directory, std::string_view key, size_t limit)
    : key_(XXH3_64bits(key.data(), key.size())),
      folder_(directory / fmt::format("{}{:016x}", folder_prefix, key_)),
      limit_(limit) {
  try {
    fs::create_directories(folder_);
    fs::permissions(folder_, fs::perms::owner_all);
    lock_ = lock_folder(folder_);
    if (lock_ < 0) fail("another process is using the cache folder {}", folder_.string());
    limit_ -= trim_idle_folders(directory, limit / 2);
  } catch (const fs::filesystem_error& error) {
    if (lock_ >= 0) close(lock_);
    fail("cannot keep a cache in {}: {}", directory.string(), error.code().message());
  }
}

CacheFiles::~CacheFiles() { close(lock_); }

size_t CacheFiles::file_bytes(size_t payload_bytes) { return sizeof(Header) + payload_bytes; }

fs::path CacheFiles::path(uint64_t id) const { return folder_ / fmt::format("{:016x}{}", id, extension); }

std::vector<CacheFile> CacheFiles::list() const {
  std::vector<CacheFile> files;
  for (const fs::directory_entry& item : fs::directory_iterator(folder_)) {
    if (item.path().extension() != extension) continue;
    std::ifstream file(item.path(), std::ios::binary);
    const std::optional<Header> header = read_header(file, key_);
    if (!header || item.path() != path(header->id)) {
      fs::remove(item);
      continue;
    }
    files.push_back({.id = header->id,
                     .parent_id = header->parent_id,
                     .kind = header->is_page != 0 ? CacheEntry::Kind::page : CacheEntry::Kind::snapshot,
                     .start = header->start,
                     .tokens = {header->tokens.begin(), header->tokens.begin() + header->token_count}});
  }
  return files;
}

bool CacheFiles::write(const CacheEntry& entry, std::span<const std::byte> payload) const {
  Header header{.key = key_,
                .id = entry.id,
                .parent_id = entry.parent->id,
                .is_page = entry.is_page() ? 1 : 0,
                .start = entry.start,
                .token_count = entry.tokens.size(),
                .payload_checksum = XXH3_64bits(payload.data(), payload.size())};
  std::ranges::copy(entry.tokens, header.tokens.begin());
  header.checksum = header.expected_checksum();

  std::ofstream file(path(entry.id), std::ios::binary);
  std::error_code error;
  fs::permissions(path(entry.id), fs::perms::owner_read | fs::perms::owner_write, error);
  file.write(reinterpret_cast<const char*>(&header), sizeof(header));
  file.write(reinterpret_cast<const char*>(payload.data()), std::ssize(payload));
  file.close();
  if (file && !error) return true;
  remove(entry.id);
  return false;
}

bool CacheFiles::read(uint64_t id, std::span<std::byte> payload) const {
  std::ifstream file(path(id), std::ios::binary);
  const std::optional<Header> header = read_header(file, key_);
  file.read(reinterpret_cast<char*>(payload.data()), std::ssize(payload));
  if (header && file && header->payload_checksum == XXH3_64bits(payload.data(), payload.size())) return true;
  remove(id);
  return false;
}

void CacheFiles::remove(uint64_t id) const {
  std::error_code ignored;
  fs::remove(path(id), ignored);
}

}  // namespace pergola
