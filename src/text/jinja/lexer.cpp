#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>

#include "core/error.h"
#include "text/jinja/strings.h"
#include "text/jinja/syntax.h"
#include "text/utf8.h"

namespace pergola::jinja {
namespace {

using Kind = Lexeme::Kind;
constexpr size_t npos = std::string_view::npos;

bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }
bool is_name_byte(char byte) { return std::isalnum(static_cast<uint8_t>(byte)) != 0 || byte == '_'; }

// Jinja reads every kind of line end as \n, and drops one at the very end.
std::string normalised(std::string_view source) {
  if (source.starts_with("\uFEFF")) source.remove_prefix(3);
  std::string text = to_valid_utf8(source);
  size_t length = 0;
  for (size_t offset = 0; offset < text.size(); ++offset) {
    if (text[offset] != '\r' || text[offset + 1] != '\n') text[length++] = text[offset] == '\r' ? '\n' : text[offset];
  }
  text.resize(length);
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Lexeme> run() {
    while (!rest_.empty()) {
      size_t tag = rest_.find('{');
      while (tag != npos && rest_.substr(tag + 1, 1).find_first_of("{%#") == npos) tag = rest_.find('{', tag + 1);
      read_text(std::min(tag, rest_.size()));
      if (tag != npos) read_tag();
    }
    add(Kind::end);
    return std::move(lexemes_);
  }

 private:
  [[noreturn]] void refuse(std::string_view fault) const { fail("line {}: {}", line_, fault); }
  char peek(size_t offset = 0) const { return offset < rest_.size() ? rest_[offset] : '\0'; }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) at_line_start_ = taken.back() == '\n';
    rest_.remove_prefix(taken.size());
    return taken;
  }
  void skip_space() { take(rest_.size() - strip_left(rest_).size()); }

  void add(Kind kind, std::string_view text = {}, Value value = {}) {
    lexemes_.push_back({.kind = kind, .text = std::string(text), .value = std::move(value), .line = line_});
  }

  // The text up to a tag, less the whitespace that the tag removes.
  void read_text(size_t length) {
    const bool started_line = at_line_start_;
    std::string_view text = take(length);
    if (peek(2) == '-') {
      text = strip_right(text);
    } else if (!rest_.empty() && peek(1) != '{' && peek(2) != '+') {
      const size_t line_start = text.rfind('\n') + 1;
      if ((line_start > 0 || started_line) && strip_left(text.substr(line_start)).empty()) {
        text = text.substr(0, line_start);
      }
    }
    if (!text.empty()) add(Kind::text, text);
  }

  bool read_tag_end(std::string_view closer) {
    const bool is_output = closer == "}}";
    const char sign = peek() == '-' || (peek() == '+' && !is_output) ? peek() : '\0';
    const size_t sign_length = sign != '\0' ? 1 : 0;
    if (!rest_.substr(sign_length).starts_with(closer)) return false;
    take(sign_length + closer.size());
    if (sign == '-') skip_space();
    if (sign == '\0' && !is_output && peek() == '\n') take(1);
    return true;
  }

  void read_tag() {
    const char opener = peek(1);
    take(peek(2) == '-' || peek(2) == '+' ? 3 : 2);
    if (opener == '#') {
      while (!read_tag_end("#}")) {
        if (take(1).empty()) refuse("a comment is not closed");
      }
      return;
    }
    skip_space();
    if (opener == '%' && rest_.starts_with("raw") && !is_name_byte(peek(3))) {
      read_raw();
      return;
    }
    add(opener == '{' ? Kind::output_start : Kind::statement_start);
    for (int braces = 0; braces > 0 || !read_tag_end(opener == '{' ? "}}" : "%}"); skip_space()) {
      if (rest_.empty()) refuse("a tag is not closed");
      braces += static_cast<int>(peek() == '{') - static_cast<int>(peek() == '}');
      read_lexeme();
    }
    add(Kind::tag_end);
  }

  void read_raw() {
    take(3);
    skip_space();
    if (rest_.starts_with("%}")) {
      take(2);  // trim_blocks does not apply here.
    } else if (!read_tag_end("%}")) {
      refuse("expected the end of the raw tag");
    }
    for (size_t tag = rest_.find("{%"); tag != npos; tag = rest_.find("{%", tag + 1)) {
      if (!strip_left(strip_left(rest_.substr(tag + 2), "+-")).starts_with("endraw")) continue;
      read_text(tag);
      take(rest_.find("endraw") + 6);
      skip_space();
      if (read_tag_end("%}")) return;
      break;
    }
    refuse("a raw block is not closed");
  }

  void read_lexeme() {
    if (peek() == '"' || peek() == '\'') {
      read_string();
    } else if (is_digit(peek())) {
      read_number();
    } else if (is_name_byte(peek())) {
      add(Kind::name, take(std::ranges::find_if_not(rest_, is_name_byte) - rest_.begin()));
    } else {
      constexpr std::array<std::string_view, 6> pairs = {"==", "!=", "<=", ">=", "//", "**"};
      if (std::string_view("+-*/%~<>=()[]{}.,:|!").find(peek()) == npos) refuse("unexpected character in a tag");
      add(Kind::symbol, take(std::ranges::find(pairs, rest_.substr(0, 2)) != pairs.end() ? 2 : 1));
    }
  }

  void read_number() {
    const char* end = rest_.data() + rest_.size();
    int64_t integer = 0;
    double real = 0;
    const auto as_integer = std::from_chars(rest_.data(), end, integer);
    const auto as_real = std::from_chars(rest_.data(), end, real);
    if (as_integer.ec != std::errc() || as_real.ec != std::errc()) refuse("a number is too large");
    const bool is_index = lexemes_.back().kind == Kind::symbol && lexemes_.back().text == ".";
    const bool is_real = as_real.ptr > as_integer.ptr + 1 && !is_index;
    add(Kind::literal, take((is_real ? as_real.ptr : as_integer.ptr) - rest_.data()),
        is_real ? Value::real(real) : Value::integer(integer));
  }

  void read_string() {
    const char quote = take(1)[0];
    std::string text;
    while (peek() != quote) {
      if (rest_.empty()) refuse("a string is not closed");
      const char byte = take(1)[0];
      if (byte == '\\') {
        read_escape(text);
      } else {
        text += byte;
      }
    }
    take(1);
    add(Kind::literal, "a string", std::move(text));
  }

  void read_escape(std::string& text) {
    if (const size_t index = std::string_view("ntrabfv0\\'\"").find(peek()); index != npos) {
      text += "\n\t\r\a\b\f\v\0\\'\""[index];
      take(1);
    } else if (const size_t width = std::string_view("xuU").find(peek()); width != npos) {
      take(1);
      const std::string_view digits = take(size_t{2} << width);
      uint32_t character = 0;
      const auto result = std::from_chars(digits.data(), digits.data() + digits.size(), character, 16);
      if (result.ec != std::errc() || result.ptr != digits.end() || character > 0x10FFFF) refuse("a bad escape");
      append_character(text, static_cast<int32_t>(character));
    } else if (peek() == '\n') {
      take(1);
    } else {
      text += '\\';
    }
  }

  std::string_view rest_;
  int line_ = 1;
  bool at_line_start_ = true;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) { return Lexer(normalised(source)).run(); }

}  // namespace pergola::jinja
