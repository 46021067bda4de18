#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace pergola {

// A whole file, mapped read-only. Its bytes stay in place when the object moves.
class MappedFile {
 public:
  explicit MappedFile(std::filesystem::path path);
  MappedFile(MappedFile&& other) noexcept;
  MappedFile& operator=(MappedFile&&) = delete;
  ~MappedFile();

  const std::filesystem::path& path() const { return path_; }
  std::span<const std::byte> bytes() const { return bytes_; }
  std::string_view text() const { return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()}; }

  // Changes when the file is rewritten or replaced.
  const std::string& identity() const { return identity_; }

 private:
  std::filesystem::path path_;
  std::span<const std::byte> bytes_;
  std::string identity_;
};

}  // namespace pergola
