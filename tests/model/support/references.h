#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/numeric.h"

namespace pergola::testing {

// The mean over rows of KL(expected || actual), both [row][width] logits.
double mean_divergence(std::span<const float> expected, std::span<const float> actual, int width);

// These read the fixtures' "expected" folder.
std::filesystem::path expected_path(const std::string& file);
std::vector<float> expected_floats(const std::string& file, const std::string& tensor);
std::vector<Token> passage_tokens();
std::vector<Token> smollm2_passage_tokens();
std::vector<std::vector<Token>> smollm2_rows();

struct RecordedChat {
  std::string name;
  std::vector<Token> prompt;
  std::vector<Token> reply;
  double least_margin = 0;
  bool has_picture = false;
};
std::vector<RecordedChat> recorded_chats(const std::string& file);

// The folder of SmolLM2-135M-Instruct, or nothing if it has not been pulled.
const std::string& smollm2_location();

}  // namespace pergola::testing
