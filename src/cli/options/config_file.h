#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace pergola {

struct ConfigItem {
  int line = 0;
  std::string section;  // Empty at the top.
  std::string key;
  std::vector<std::string> values;  // One, or an array's.
};

// TOML's sections, strings and flat arrays. A value without quotes is its text as typed, so `ctx-size = 128K` works.
// (CLI11's reader changes values unasked: it splits them at spaces, and keeps the comments inside an array.)
// Throws an Error that names the line.
std::vector<ConfigItem> parse_config(std::string_view text);

}  // namespace pergola
