#include "support/paths.h"

#include <cstdlib>

#include "core/error.h"

namespace pergola::testing {

std::filesystem::path source_path(const std::filesystem::path& relative) {
  const char* root = std::getenv("PERGOLA_SOURCE");
  return std::filesystem::path(root != nullptr ? root : PERGOLA_SOURCE_DIRECTORY) / relative;
}

std::filesystem::path shared_path(const std::filesystem::path& relative) {
  const char* root = std::getenv("PERGOLA_SHARED");
  return (root != nullptr ? std::filesystem::path(root) : source_path("../shared")) / relative;
}

ScratchFolder::ScratchFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "pergola-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) fail("cannot create {}", pattern);
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace pergola::testing
