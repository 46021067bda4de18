#pragma once

#include <gmock/gmock.h>

#include <string>

#include "core/error.h"
#include "core/file.h"
#include "core/mapped_file.h"
#include "formats/checkpoint.h"
#include "support/paths.h"

namespace pergola::testing {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

inline std::string read_file(const std::filesystem::path& path) { return std::string(MappedFile(path).text()); }

inline void write_file(const std::filesystem::path& path, std::string_view text) {
  File(path, O_WRONLY | O_CREAT | O_TRUNC).write(text);
}

// The message of the Error that `action` throws.
inline std::string refusal(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

inline std::string refusal_to_open(const std::string& location) {
  return refusal([&] { open_checkpoint(location)->read_text_assets(); });
}

}  // namespace pergola::testing
