#pragma once

#include <gtest/gtest.h>

#include <filesystem>

namespace pergola::testing {

// A path in the repository. PERGOLA_SOURCE overrides where that is, for tests that run on another machine.
std::filesystem::path source_path(const std::filesystem::path& relative);

// A path in the reference material (fixtures, published configs and templates), which lies in ../shared or wherever
// PERGOLA_SHARED says.
std::filesystem::path shared_path(const std::filesystem::path& relative);

}  // namespace pergola::testing

#define SKIP_UNLESS_PRESENT(file) \
  if (!std::filesystem::exists(file)) GTEST_SKIP() << (file) << " is not here"
