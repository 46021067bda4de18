#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace pergola {

// Watches the output, token by token, for strings that must not appear in it.
class BannedStrings {
 public:
  struct Finding {
    bool matched = false;
    int token = 0;  // The output token in which the match starts, or else the first that may yet start one.
  };

  explicit BannedStrings(std::span<const std::string> strings);

  bool empty() const { return strings_.empty(); }
  Finding push(std::string_view token_text);
  void pop();

 private:
  int token_at(size_t offset) const;

  std::vector<std::string> strings_;  // In lower case and in order. None begins with another.
  size_t longest_ = 0;
  std::string text_;
  std::vector<size_t> token_starts_;
};

}  // namespace pergola
