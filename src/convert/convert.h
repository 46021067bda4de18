#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "convert/rates.h"

namespace pergola::convert {

struct ConvertOptions {
  std::filesystem::path source;  // A Hugging Face folder.
  std::filesystem::path output;

  double bits = 4;                // The most that the layers' mean rate may be.
  std::vector<DeviceChoice> fit;  // If not empty, `bits` is the most that fits these cards,
  int fit_context = 32768;        // beside so many tokens.
  FixedRates fixed;

  std::optional<std::string> calibration_text;  // Without it, the model writes its own.
  int calibration_rows = 0;                     // 0 follows the model's width.
  int calibration_length = 1024;

  std::vector<DeviceChoice> devices;  // One is used: the roomiest GPU, if there is any. Empty stands for all.
  int thread_count = 0;
  double checkpoint_seconds = 60;  // While measuring, for each 2 GiB of its state.

  // Either may throw to stop the conversion, which the next call with the same options resumes. Calls come one at a
  // time, but from any thread.
  std::function<void(std::string_view phase, uint64_t done, uint64_t total)> progress = [](auto...) {};
  std::function<void(const std::string& sentence)> notice = [](const auto&) {};
};

struct ConvertResult {
  double bits = 0;
  size_t byte_count = 0;  // Of the weights' files.
  double divergence = 0;  // The mean KL from the source, on tokens that were not calibrated on.
  size_t held_out_tokens = 0;
};

// Makes an EXL3 folder, which appears only when it is whole.
ConvertResult convert_model(const ConvertOptions& options);

}  // namespace pergola::convert
