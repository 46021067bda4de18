#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/error.h"

namespace pergola {

// Takes an option's value. Throws an Error that says what was expected; the parser adds the option's name.
using Setter = std::function<void(const std::string&)>;

struct Option {
  // As typed: "--ctx-size", "-c". The first is the one that help and messages lead with. A name without a dash is an
  // argument given by position.
  std::vector<std::string> names;
  std::string value_name;  // Empty for a switch, whose setter gets "true" or, from a file, what the file says.
  std::string help;
  Setter set;
  std::string group;       // Help leaves out an option with none.
  std::string bare_value;  // If not empty, the value may be left out, and this stands for it.
  bool list = false;       // In a file, an array means one use of the option for each element, not "a,b".

  bool positional() const { return !names.front().starts_with('-'); }
};

// A command's options, as plain data. Setters run in the order of the command line, once for each use.
class Options {
 public:
  // Heads the options that follow, in help.
  void group(std::string title) { group_ = std::move(title); }

  // `names` is a comma-separated list. The reference is good until the next call.
  Option& add(std::string_view names, std::string value_name, std::string help, Setter set);
  Option& add_switch(std::string_view names, std::string help, bool& target, bool when_given = true);

  const std::vector<Option>& all() const { return options_; }
  const Option* find(std::string_view name) const;

 private:
  std::vector<Option> options_;
  std::string group_ = "Options";
};

// All of these ignore letter case and surrounding space.
bool parse_boolean(std::string_view text);
int64_t parse_integer(std::string_view text, int64_t least, int64_t most);  // "128K" is 131072.
double parse_number(std::string_view text, double least, double most);
size_t parse_choice(std::string_view text, const std::vector<std::string_view>& choices);

// A text file as an editor may have saved it: without a byte-order mark, with LF line ends. "-" is standard input.
std::string read_text_file(const std::string& path);

// Makers of setters. Targets may be optionals.
template <typename Target>
Setter text_into(Target& target) {
  return [&target](const std::string& text) { target = text; };
}

template <typename Target>
Setter integer_into(Target& target, int least, int most = std::numeric_limits<int>::max()) {
  return [=, &target](const std::string& text) { target = static_cast<int>(parse_integer(text, least, most)); };
}

template <typename Target>
Setter number_into(Target& target, double least, double most) {
  return [=, &target](const std::string& text) { target = static_cast<float>(parse_number(text, least, most)); };
}

template <typename Value>
Setter choice_into(Value& target, std::initializer_list<std::pair<std::string_view, Value>> choices) {
  std::vector<std::string_view> names;
  std::vector<Value> values;
  for (const auto& [name, value] : choices) {
    names.push_back(name);
    values.push_back(value);
  }
  return [=, &target](const std::string& text) { target = values[parse_choice(text, names)]; };
}

}  // namespace pergola
