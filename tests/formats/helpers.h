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
  std::filesystem::remove(path);  // ext4 waits for the disk when a file is emptied and written again.
  File(path, O_WRONLY | O_CREAT).write(text);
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

// Reads what the engine would, down to the last byte of each tensor.
void read_every_tensor(const Checkpoint& model);

// Every tensor of `actual` is within `tolerance` of the same in `expected`, relative to its RMS.
void expect_same_weights(const Checkpoint& actual, const Checkpoint& expected, double tolerance = 1e-6);
void expect_same_text(const TextAssets& actual, const TextAssets& expected);

// A config's numbers, for comparing.
std::vector<double> sizes_of(const ModelConfig& config);

// Damages a few of a file's first `region` bytes, over and over. Anything but success or an Error fails the test.
void mutate(const std::filesystem::path& path, size_t region, const std::string& location, int trial_count,
            bool with_text);

}  // namespace pergola::testing
