#include "cli/options/config_file.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "text/utf8.h"

namespace pergola {
namespace {

class ConfigReader {
 public:
  explicit ConfigReader(std::string_view text) : rest_(text) {}

  int line() const { return line_; }

  std::vector<ConfigItem> read() {
    std::vector<ConfigItem> items;
    std::string section;
    for (skip_lines(); !rest_.empty(); skip_lines()) {
      if (accept("[")) {
        section = read_plain("]");
        if (!accept("]")) fail("the section's name has no closing ]");
      } else {
        items.push_back(read_item(section));
      }
      if (!read_plain("#").empty()) fail("there is more after the value; put all of it in one pair of quotes");
    }
    return items;
  }

 private:
  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    return taken;
  }

  bool accept(std::string_view text) { return rest_.starts_with(text) && !take(text.size()).empty(); }

  // Lines copied from a web page come with no-break spaces.
  void skip_spaces() {
    while (accept(" ") || accept("\t") || accept("\u00A0")) continue;
  }

  void skip_lines() {
    do {
      skip_spaces();
      if (rest_.starts_with('#')) take(rest_.find('\n'));
    } while (accept("\n"));
  }

  // Up to one of `ends`, a comment or the end of the line. A # inside a word starts no comment.
  std::string read_plain(std::string_view ends) {
    std::string text;
    while (true) {
      const size_t before = rest_.size();
      skip_spaces();
      const bool starts_word = rest_.size() < before || text.empty();
      if (rest_.empty() || rest_[0] == '\n' || ends.find(rest_[0]) != ends.npos || (starts_word && rest_[0] == '#'))
        return text;
      text.append(starts_word && !text.empty() ? " " : "").append(take(1));
    }
  }

  void read_escape(std::string& text) {
    constexpr std::string_view letters = "btnfr\"\\";
    const std::string_view letter = take(1);
    if (const size_t index = letters.find(letter); index != letters.npos) {
      text += "\b\t\n\f\r\"\\"[index];
    } else if (letter == "\n") {
      take(rest_.find_first_not_of(" \t\n"));
    } else {
      const std::string_view digits = take(letter == "u" ? 4 : letter == "U" ? 8 : 0);
      uint32_t code = 0;
      const bool is_number = std::from_chars(digits.begin(), digits.end(), code, 16).ptr == digits.end();
      if (!is_number || code == 0 || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000))
        fail("a backslash starts no escape here; write it twice, or use single quotes");
      append_character(text, static_cast<int32_t>(code));
    }
  }

  std::string read_quoted(std::string_view quote) {
    const int first_line = line_;
    const bool has_lines = quote.size() == 3;
    if (has_lines) accept("\n");
    std::string text;
    while (!accept(quote)) {
      if (rest_.empty() || (rest_[0] == '\n' && !has_lines)) {
        line_ = first_line;
        fail("the closing {} is missing", quote);
      }
      if (quote[0] == '"' && accept("\\")) {
        read_escape(text);
      } else {
        text += take(1);
      }
    }
    return text;
  }

  std::string read_text(std::string_view ends) {
    for (const std::string_view quote : {R"(""")", "'''", "\"", "'"}) {
      if (accept(quote)) return read_quoted(quote);
    }
    for (const std::string_view quote : {"“", "”", "„", "‘", "’"}) {
      if (rest_.starts_with(quote)) fail("{} is a word processor's quote; use \"", quote);
    }
    std::string text = read_plain(ends);
    if (text.empty()) fail("a name or a value is missing");
    return text;
  }

  ConfigItem read_item(const std::string& section) {
    ConfigItem item{line_, section, read_text("=.")};
    if (section.empty() && accept(".")) item.section = std::exchange(item.key, read_text("="));
    skip_spaces();
    if (!accept("=")) fail("lines are `name = value`, with the names of --help");
    skip_spaces();
    if (!accept("[")) {
      item.values = {read_text("")};
      return item;
    }
    for (skip_lines(); !accept("]"); skip_lines()) {
      item.values.push_back(read_text(",]"));
      skip_lines();
      if (!accept(",") && !rest_.starts_with(']')) fail("the array of line {} needs a comma or its ]", item.line);
    }
    return item;
  }

  std::string_view rest_;
  int line_ = 1;
};

}  // namespace

std::vector<ConfigItem> parse_config(std::string_view text) {
  ConfigReader reader(text);
  try {
    return reader.read();
  } catch (const Error& error) {
    fail("line {}: {}", reader.line(), error.what());
  }
}

}  // namespace pergola
