#pragma once

#include <gtest/gtest.h>

#include <filesystem>

namespace pergola::testing {

// A path in the repository. PERGOLA_SOURCE overrides where that is, for tests that run on another machine.
std::filesystem::path source_path(const std::filesystem::path& relative);

// A path in the reference material (fixtures, published configs and templates), which lies in ../shared or wherever
// PERGOLA_SHARED says.
std::filesystem::path shared_path(const std::filesystem::path& relative);

// An empty folder that is removed with this object.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace pergola::testing

#define SKIP_UNLESS_PRESENT(file) \
  if (!std::filesystem::exists(file)) GTEST_SKIP() << (file) << " is not here"
