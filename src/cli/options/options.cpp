#include "cli/options/options.h"

#include <fmt/ranges.h>

#include <cerrno>
#include <charconv>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

#include "core/strings.h"
#include "text/utf8.h"

namespace pergola {
namespace {

// Splits "128K" into its number and its unit in lower case. The number is NaN where there is none.
std::pair<double, std::string> parse_quantity(std::string_view written) {
  std::string ungrouped(written);
  std::erase(ungrouped, '_');  // TOML's 32_768.
  std::string_view text = trim(ungrouped);
  if (text.starts_with('+')) text.remove_prefix(1);
  double number = NAN;
  const char* end = std::from_chars(text.begin(), text.end(), number).ptr;
  return {number, lower_case(trim(std::string_view(end, text.end())))};
}

}  // namespace

Option& Options::add(std::string_view names, std::string value_name, std::string help, Setter set) {
  Option option{.value_name = std::move(value_name), .help = std::move(help), .set = std::move(set), .group = group_};
  for (const std::string_view name : split(names, ',')) {
    if (find(name) != nullptr) throw std::logic_error(fmt::format("the option {} is declared twice", name));
    option.names.emplace_back(name);
  }
  return options_.emplace_back(std::move(option));
}

Option& Options::add_switch(std::string_view names, std::string help, bool& target, bool when_given) {
  return add(names, "", std::move(help),
             [&target, when_given](const std::string& text) { target = parse_boolean(text) == when_given; });
}

const Option* Options::find(std::string_view name) const {
  for (const Option& option : options_) {
    if (std::ranges::find(option.names, name) != option.names.end()) return &option;
  }
  return nullptr;
}

bool parse_boolean(std::string_view text) {
  return parse_choice(text, {"off", "on", "false", "true", "no", "yes", "0", "1"}) % 2 == 1;
}

int64_t parse_integer(std::string_view text, int64_t least, int64_t most) {
  const auto [number, unit] = parse_quantity(text);
  const double value = unit == "k" ? number * 1024 : number;
  // "32.768" and "32.000" are some countries' thousands, so no point is taken for a decimal one.
  const bool whole = (unit.empty() || unit == "k") && text.find('.') == std::string_view::npos;
  if (!whole || value != std::floor(value) || value < static_cast<double>(least) || value > static_cast<double>(most)) {
    if (most >= std::numeric_limits<int>::max()) fail("expected a whole number from {} up, not '{}'", least, text);
    fail("expected a whole number from {} to {}, not '{}'", least, most, text);
  }
  return static_cast<int64_t>(value);
}

double parse_number(std::string_view text, double least, double most) {
  const auto [number, unit] = parse_quantity(text);
  if (!unit.empty() || std::isnan(number) || number < least || number > most) {
    fail("expected a number from {} to {}, not '{}'", least, most, text);
  }
  return number;
}

size_t parse_choice(std::string_view text, const std::vector<std::string_view>& choices) {
  const auto found = std::ranges::find(choices, lower_case(trim(text)));
  if (found == choices.end()) fail("expected one of {}, not '{}'", fmt::join(choices, ", "), text);
  return found - choices.begin();
}

std::string read_text_file(const std::string& path) {
  std::ifstream file;
  if (path != "-") {
    if (std::filesystem::is_directory(path)) fail("{} is a folder, not a file", path);
    file.open(path, std::ios::binary);
    if (!file) fail("cannot read {}: {}", path, std::generic_category().message(errno));
  }
  std::ostringstream whole;
  whole << (path == "-" ? std::cin.rdbuf() : file.rdbuf());
  const std::string_view bytes = without_byte_order_mark(whole.view());
  if (!is_valid_utf8(bytes) || bytes.find('\0') != std::string_view::npos) {
    fail("{} is not UTF-8 text; save it as UTF-8", path == "-" ? "standard input" : path);
  }
  std::string text;
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (bytes.substr(i, 2) != "\r\n") text += bytes[i] == '\r' ? '\n' : bytes[i];
  }
  return text;
}

}  // namespace pergola
