#include "core/file.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <vector>

#include "core/error.h"

namespace pergola {

File::File(std::filesystem::path path, int flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_to("open");
}

File::~File() { close(descriptor_); }

struct stat File::status() const {
  struct stat result{};
  if (fstat(descriptor_, &result) != 0) fail_to("examine");
  return result;
}

void File::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_to("write");
    if (written > 0) bytes = bytes.subspan(written);
  }
}

void File::write_pieces(size_t size, const std::function<void(size_t, std::span<std::byte>)>& source) {
  std::vector<std::byte> piece(std::min<size_t>(size, 1 << 20));
  for (size_t offset = 0; offset < size; offset += piece.size()) {
    piece.resize(std::min(piece.size(), size - offset));
    source(offset, piece);
    write(piece);
  }
}

void File::resize(size_t size) {
  if (ftruncate(descriptor_, static_cast<off_t>(size)) != 0) fail_to("resize");
}

void File::flush() {
  if (fdatasync(descriptor_) != 0) fail_to("write");
}

void File::fail_to(std::string_view action) const {
  const std::string cause = std::generic_category().message(errno);
  fail("cannot {} {}: {}", action, path_.string(), cause);
}

std::string expand_home(const std::string& path) {
  const char* home = std::getenv("HOME");
  return home != nullptr && path.starts_with("~/") ? home + path.substr(1) : path;
}

void replace_file(const std::filesystem::path& path, const std::function<void(File&)>& write) {
  const std::string temporary = path.string() + "." + std::to_string(syscall(SYS_gettid)) + ".incomplete";
  try {
    File file(temporary, O_WRONLY | O_CREAT | O_TRUNC);
    write(file);
    file.flush();
    if (rename(temporary.c_str(), path.c_str()) != 0) {
      fail("cannot write {}: {}", path.string(), std::generic_category().message(errno));
    }
  } catch (...) {
    unlink(temporary.c_str());
    throw;
  }
}

void replace_file(const std::filesystem::path& path, std::string_view contents) {
  replace_file(path, [&](File& file) { file.write(contents); });
}

}  // namespace pergola
