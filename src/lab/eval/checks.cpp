#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>
#include <span>

#include "core/strings.h"
#include "lab/eval/trial.h"

namespace pergola::lab {
namespace {

constexpr std::string_view digits = "0123456789";

// In lower case.
std::string conclusion(std::string_view reply) {
  const std::string text = lower_case(reply);
  const auto says_something = [](std::string_view line) {
    return line.find_first_not_of(" \t\r*_`$:\\[]") != line.npos;
  };
  constexpr std::string_view marker = "answer:";
  const size_t marked = text.rfind(marker);
  std::vector<std::string_view> lines =
      split(std::string_view(text).substr(marked == text.npos ? 0 : marked + marker.size()), '\n');
  if (marked == text.npos) std::ranges::reverse(lines);
  const auto found = std::ranges::find_if(lines, says_something);
  return std::string(found == lines.end() ? "" : *found);
}

bool is_letter(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0; }

bool has_word(std::string_view text, std::string_view word) {
  for (size_t at = text.find(word); at != text.npos; at = text.find(word, at + 1)) {
    const size_t end = at + word.size();
    if ((at == 0 || !is_letter(text[at - 1])) && (end == text.size() || !is_letter(text[end]))) return true;
  }
  return false;
}

// Text without spaces, such as Chinese or one letter again and again, is cut into pieces that stand for words.
std::vector<std::string_view> words_of(std::string_view text) {
  constexpr size_t longest_word = 24;
  constexpr std::string_view space = " \t\r\n";
  std::vector<std::string_view> words;
  for (size_t at = text.find_first_not_of(space); at != text.npos; at = text.find_first_not_of(space, at)) {
    const std::string_view piece = text.substr(at, longest_word);
    at += words.emplace_back(piece.substr(0, piece.find_first_of(space))).size();
  }
  return words;
}

std::map<std::vector<std::string_view>, int> count_runs(const std::vector<std::string_view>& words, size_t length) {
  std::map<std::vector<std::string_view>, int> counts;
  for (size_t at = 0; at + length <= words.size(); ++at) ++counts[{&words[at], &words[at] + length}];
  return counts;
}

}  // namespace

bool ends_with_number(std::string_view reply, int64_t number) {
  std::string text = conclusion(reply);
  // TeX writes thousands as 1{,}000.
  std::erase_if(text, [](char letter) { return letter == '{' || letter == '}' || letter == '\\'; });
  const size_t last = text.find_last_of(digits);
  if (last == text.npos) return false;
  const size_t first = text.find_first_of(digits, text.find_last_not_of("0123456789,.", last) + 1);
  std::string found = text.substr(first, last + 1 - first);
  std::erase(found, ',');
  if (const size_t point = found.find('.');
      point != found.npos && found.find_first_not_of('0', point + 1) == found.npos) {
    found.resize(point);
  }
  const std::string_view before = std::string_view(text).substr(0, first);
  return (before.ends_with('-') || before.ends_with("−") ? "-" : "") + found == std::to_string(number);
}

bool ends_with_choice(std::string_view reply, std::string_view right, const std::vector<std::string>& choices) {
  const std::string text = conclusion(reply);
  const auto is_rival = [&](const std::string& choice) {
    return choice != right && has_word(text, lower_case(choice));
  };
  return has_word(text, lower_case(right)) && std::ranges::none_of(choices, is_rival);
}

std::string_view code_of(std::string_view reply) {
  std::string_view code = reply;
  const char* start = nullptr;
  for (const std::string_view line : split(reply, '\n')) {
    if (!trim(line).starts_with("```")) continue;
    if (start != nullptr) code = {start, line.data()};
    start = start == nullptr ? line.data() + line.size() : nullptr;
  }
  return code;
}

bool same_json(std::string_view text, std::string_view expected) {
  // The comparison goes no deeper than `expected` does.
  return nlohmann::json::parse(text, nullptr, false) == nlohmann::json::parse(expected);
}

Repetition measure_repetition(std::string_view text) {
  const std::string lower = lower_case(text);
  const std::vector<std::string_view> words = words_of(lower);
  Repetition repetition;
  if (words.size() < 12) return repetition;
  repetition.repeated_share =
      1 - static_cast<double>(count_runs(words, 4).size()) / static_cast<double>(words.size() - 3);
  for (const auto& [window, count] : count_runs(words, 12))
    repetition.most_windows = std::max(repetition.most_windows, count);
  return repetition;
}

std::string digest(std::string_view bytes) {
  uint64_t bits = 0;
  for (const char byte : bytes) bits = random_bits(bits, static_cast<unsigned char>(byte));
  return fmt::format("{:016x}", bits);
}

}  // namespace pergola::lab
