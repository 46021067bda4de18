#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <cstddef>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace pergola {

// An open file. Every failure is an Error that names the file and the cause.
class File {
 public:
  // `flags` are those of open(2).
  File(std::filesystem::path path, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  struct stat status() const;

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  // Writes `size` bytes that `source` gives a piece at a time.
  void write_pieces(size_t size, const std::function<void(size_t offset, std::span<std::byte> piece)>& source);
  void resize(size_t size);
  // Returns once the contents are on the disk.
  void flush();

 private:
  [[noreturn]] void fail_to(std::string_view action) const;

  std::filesystem::path path_;
  int descriptor_;
};

// No shell expands the ~/ in a configuration file, or after --option=.
std::string expand_home(const std::string& path);

// Readers see the old contents or the new, never a part.
void replace_file(const std::filesystem::path& path, const std::function<void(File&)>& write);
void replace_file(const std::filesystem::path& path, std::string_view contents);

}  // namespace pergola
