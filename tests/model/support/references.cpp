#include "model/support/references.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "formats/hub.h"
#include "formats/safetensors.h"
#include "support/paths.h"

namespace pergola::testing {
namespace {

double log_sum_exp(std::span<const float> logits) {
  const float greatest = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - greatest);
  return greatest + std::log(sum);
}

nlohmann::json read_json(const std::string& file) { return nlohmann::json::parse(std::ifstream(expected_path(file))); }

std::vector<int32_t> expected_integers(const std::string& file, const std::string& name) {
  const SafetensorsFile tensors(expected_path(file + ".safetensors"));
  const std::span<const std::byte> bytes = tensors.at(name).bytes;
  std::vector<int64_t> values(bytes.size() / sizeof(int64_t));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return {values.begin(), values.end()};
}

}  // namespace

double mean_divergence(std::span<const float> expected, std::span<const float> actual, int width) {
  if (expected.empty() || expected.size() != actual.size()) fail("{} logits, not {}", actual.size(), expected.size());
  double sum = 0;
  for (size_t start = 0; start < expected.size(); start += width) {
    const double expected_norm = log_sum_exp(expected.subspan(start, width));
    const double actual_norm = log_sum_exp(actual.subspan(start, width));
    for (size_t index = start; index < start + width; ++index) {
      const double log_expected = expected[index] - expected_norm;
      sum += std::exp(log_expected) * (log_expected - (actual[index] - actual_norm));
    }
  }
  return sum * width / static_cast<double>(expected.size());
}

std::filesystem::path expected_path(const std::string& file) { return shared_path("fixtures/expected") / file; }

std::vector<float> expected_floats(const std::string& file, const std::string& tensor) {
  return SafetensorsFile(expected_path(file + ".safetensors")).floats(tensor);
}

std::vector<Token> passage_tokens() { return read_json("passage.json").at("ids"); }

std::vector<Token> smollm2_passage_tokens() { return expected_integers("smollm2", "ids"); }

std::vector<std::vector<Token>> smollm2_rows() { return read_json("smollm2-rows.json").at("rows"); }

std::vector<RecordedChat> recorded_chats(const std::string& file) {
  std::vector<RecordedChat> chats;
  std::ifstream lines(expected_path(file));
  for (std::string line; std::getline(lines, line);) {
    const auto chat = nlohmann::json::parse(line);
    RecordedChat& added = chats.emplace_back(
        RecordedChat{.name = chat.value("name", ""),
                     .prompt = chat.at("prompt_ids"),
                     .reply = chat.at("reply_ids"),
                     .least_margin = chat.value("least_margin", 0.0),
                     .has_picture = chat.at("prompt").get<std::string>().find("<|image_pad|>") != std::string::npos});
    // Such a reply holds only up to its first near-tie.
    if (chat.contains("margins")) {
      const std::vector<double> margins = chat.at("margins");
      added.reply.resize(std::ranges::find_if(margins, [](double margin) { return margin < 0.1; }) - margins.begin());
    }
  }
  return chats;
}

const std::string& smollm2_location() {
  static const std::string location = []() -> std::string {
    HubOptions options = HubOptions::from_environment();
    options.offline = true;
    try {
      return resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct", options);
    } catch (const Error&) {
      return "";
    }
  }();
  return location;
}

}  // namespace pergola::testing
