#include "support/paths.h"

#include <cstdlib>

namespace pergola::testing {

std::filesystem::path source_path(const std::filesystem::path& relative) {
  const char* root = std::getenv("PERGOLA_SOURCE");
  return std::filesystem::path(root != nullptr ? root : PERGOLA_SOURCE_DIRECTORY) / relative;
}

std::filesystem::path shared_path(const std::filesystem::path& relative) {
  const char* root = std::getenv("PERGOLA_SHARED");
  return (root != nullptr ? std::filesystem::path(root) : source_path("../shared")) / relative;
}

}  // namespace pergola::testing
