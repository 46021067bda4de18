#include "engine/sampling/banned_strings.h"

#include <algorithm>

#include "core/strings.h"

namespace pergola {

BannedStrings::BannedStrings(std::span<const std::string> strings) {
  std::vector<std::string> sorted;
  for (const std::string& text : strings) {
    if (!text.empty()) sorted.push_back(lower_case(text));
  }
  std::ranges::sort(sorted);
  for (std::string& text : sorted) {
    if (!strings_.empty() && text.starts_with(strings_.back())) continue;
    longest_ = std::max(longest_, text.size());
    strings_.push_back(std::move(text));
  }
}

BannedStrings::Finding BannedStrings::push(std::string_view token_text) {
  const size_t old_size = text_.size();
  token_starts_.push_back(old_size);
  text_ += lower_case(token_text);

  Finding finding{.token = static_cast<int>(token_starts_.size())};
  for (size_t start = old_size - std::min(old_size, longest_); start < text_.size(); ++start) {
    const std::string_view tail = std::string_view(text_).substr(start);
    const auto above = std::upper_bound(strings_.begin(), strings_.end(), tail);
    // One that ends in an earlier token was forced into the output.
    if (above != strings_.begin() && tail.starts_with(above[-1]) && start + above[-1].size() > old_size) {
      return {.matched = true, .token = token_at(start)};
    }
    if (above != strings_.end() && above->starts_with(tail)) finding.token = std::min(finding.token, token_at(start));
  }
  return finding;
}

void BannedStrings::pop() {
  text_.resize(token_starts_.back());
  token_starts_.pop_back();
}

int BannedStrings::token_at(size_t offset) const {
  return static_cast<int>(std::ranges::upper_bound(token_starts_, offset) - token_starts_.begin()) - 1;
}

}  // namespace pergola
