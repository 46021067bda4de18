#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace pergola {

// Passes text on up to the first stop string to be completed, holding back what may be the start of one.
class StopFilter {
 public:
  explicit StopFilter(std::vector<std::string> stop_strings);

  // Returns the text that is now safe.
  std::string push(std::string_view text);
  // Returns what was held, and starts afresh.
  std::string flush();

  bool is_stop_string(std::string_view text) const;
  bool empty() const { return stops_.empty(); }
  // After a match, the bytes from its start on.
  size_t held_bytes() const { return held_.size(); }
  const std::optional<std::string>& matched() const { return matched_; }

 private:
  // Knuth, Morris and Pratt's search.
  struct Stop {
    std::string text;
    std::vector<uint32_t> borders;
    uint32_t progress = 0;

    uint32_t advanced(uint32_t length, char byte) const;
  };

  std::vector<Stop> stops_;
  std::string held_;
  std::optional<std::string> matched_;
};

}  // namespace pergola
