// Values from and to text: JSON, and Python's way of printing.
#include <fmt/format.h>
#include <utf8proc.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/utf8.h"
#include "text/value.h"

namespace pergola {
namespace {

using Kind = Value::Kind;

// Receives nlohmann's parsing events.
class ValueBuilder {
 public:
  bool null() { return add(Value::none()); }
  bool boolean(bool value) { return add(Value::boolean(value)); }
  bool number_integer(int64_t value) { return add(Value::integer(value)); }
  bool number_unsigned(uint64_t value) {
    return value > INT64_MAX ? add(Value::big_integer(std::to_string(value)))
                             : number_integer(static_cast<int64_t>(value));
  }
  bool number_float(double value, const std::string& text) {
    return add(text.find_first_of(".eE") == std::string::npos ? Value::big_integer(text) : Value::real(value));
  }
  bool string(const std::string& text) { return add(text); }
  static bool binary(nlohmann::json::binary_t& /*bytes*/) { return false; }
  bool key(const std::string& text) {
    open_.back().key = text;
    return true;
  }
  bool start_object(size_t /*size*/) { return open(true); }
  bool start_array(size_t /*size*/) { return open(false); }
  bool end_object() { return close(std::move(open_.back().entries)); }
  bool end_array() { return close(std::move(open_.back().items)); }
  static bool parse_error(size_t /*offset*/, const std::string& /*token*/, const std::exception& /*error*/) {
    return false;
  }

  const Value& result() const { return result_; }

 private:
  // Leaves room for the lists and dictionaries that a prompt wraps around the value.
  static constexpr size_t max_depth = Value::max_depth - 16;

  struct Container {
    bool is_object = false;
    std::string key;
    Dictionary entries;
    Value::List items;
  };

  bool open(bool is_object) {
    open_.push_back({.is_object = is_object});
    return open_.size() <= max_depth;
  }
  bool close(Value value) {
    open_.pop_back();
    return add(std::move(value));
  }
  bool add(Value value) {
    if (open_.empty()) {
      result_ = std::move(value);
    } else if (open_.back().is_object) {
      open_.back().entries.set(open_.back().key, std::move(value));
    } else {
      open_.back().items.push_back(std::move(value));
    }
    return true;
  }

  std::vector<Container> open_;
  Value result_;
};

void append_real(std::string& output, double value) {
  const std::string text = fmt::format("{}", value);
  output += text;
  if (text.find_first_of(".en") == std::string::npos) output += ".0";
}

class JsonWriter {
 public:
  JsonWriter(std::string& output, const JsonStyle& style) : output_(output), style_(style) {}

  void write(const Value& value, int depth) {
    if (value.is_string()) {
      write_string(value.as_string());
    } else if (value.is_list()) {
      write_items(value.as_list(), "[]", depth, [&](const Value& item) { write(item, depth + 1); });
    } else if (value.is_dictionary()) {
      write_dictionary(value.as_dictionary(), depth);
    } else if (value.is(Kind::none)) {
      output_ += "null";
    } else if (value.is(Kind::boolean)) {
      output_ += value.truthy() ? "true" : "false";
    } else if (value.is_number() || value.is(Kind::big_integer)) {
      append_text(output_, value);
    } else {
      fail("JSON has no form for this {}", value.kind_name());
    }
  }

 private:
  void write_string(std::string_view text) {
    output_ += '"';
    if (!style_.ensure_ascii) append_json_escaped(output_, text);
    for (size_t offset = 0; style_.ensure_ascii && offset < text.size();) {
      const size_t start = offset;
      const int32_t character = read_character(text, offset);
      if (character < 0x7F) {
        append_json_escaped(output_, text.substr(start, offset - start));
      } else if (character < 0x10000) {
        output_ += fmt::format("\\u{:04x}", character);
      } else {
        output_ += fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (character >> 10), 0xDC00 + (character & 0x3FF));
      }
    }
    output_ += '"';
  }

  void write_dictionary(const Dictionary& dictionary, int depth) {
    std::vector<const Dictionary::Entry*> entries;
    entries.reserve(dictionary.size());
    for (const auto& entry : dictionary) entries.push_back(&entry);
    if (style_.sort_keys) std::ranges::sort(entries, {}, &Dictionary::Entry::first);
    write_items(entries, "{}", depth, [&](const Dictionary::Entry* entry) {
      write_string(entry->first);
      output_ += style_.key_separator;
      write(entry->second, depth + 1);
    });
  }

  template <typename Item, typename Write>
  void write_items(const std::vector<Item>& items, std::string_view brackets, int depth, const Write& write_item) {
    output_ += brackets[0];
    for (const Item& item : items) {
      if (&item != items.data()) output_ += style_.item_separator;
      start_line(depth + 1);
      write_item(item);
    }
    if (!items.empty()) start_line(depth);
    output_ += brackets[1];
  }

  void start_line(int depth) {
    if (!style_.indent) return;
    output_ += '\n';
    for (int level = 0; level < depth; ++level) output_ += *style_.indent;
  }

  std::string& output_;
  const JsonStyle& style_;
};

// Python's repr().
void append_quoted(std::string& output, const Value& value) {
  if (!value.is_string()) {
    append_text(output, value.is_defined() ? value : Value("Undefined"));
    return;
  }
  const std::string& text = value.as_string();
  const char quote = text.find('\'') != std::string::npos && text.find('"') == std::string::npos ? '"' : '\'';
  output += quote;
  for (size_t offset = 0; offset < text.size();) {
    const size_t start = offset;
    const int32_t character = read_character(text, offset);
    const auto category = utf8proc_category(character);
    if (character == quote || character == '\\') {
      output += {'\\', static_cast<char>(character)};
    } else if (character == '\n' || character == '\r' || character == '\t') {
      append_json_escaped(output, text.substr(start, 1));
    } else if (character < 0 || character == ' ' ||
               (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS)) {
      output.append(text, start, offset - start);
    } else if (character < 0x100) {
      output += fmt::format("\\x{:02x}", character);
    } else {
      output += character < 0x10000 ? fmt::format("\\u{:04x}", character) : fmt::format("\\U{:08x}", character);
    }
  }
  output += quote;
}

}  // namespace

Value parse_json(std::string_view text) {
  // nlohmann takes a zero byte for the end of the text.
  if (text.find('\0') != std::string_view::npos) return {};
  ValueBuilder builder;
  return nlohmann::json::sax_parse(text.begin(), text.end(), &builder) ? builder.result() : Value();
}

std::string to_json(const Value& value, const JsonStyle& style) {
  std::string output;
  JsonWriter(output, style).write(value, 0);
  return output;
}

void append_json_escaped(std::string& output, std::string_view text) {
  constexpr std::string_view escaped = "\"\\\n\r\t\b\f";
  constexpr std::string_view letters = "\"\\nrtbf";
  size_t start = 0;
  for (size_t offset = 0; offset < text.size(); ++offset) {
    const char byte = text[offset];
    if (static_cast<uint8_t>(byte) >= 0x20 && byte != '"' && byte != '\\') continue;
    output += text.substr(start, offset - start);
    start = offset + 1;
    if (const size_t index = escaped.find(byte); index != std::string_view::npos) {
      output += {'\\', letters[index]};
    } else {
      output += fmt::format("\\u{:04x}", static_cast<int>(byte));
    }
  }
  output += text.substr(start);
}

void append_text(std::string& output, const Value& value) {
  std::string_view separator;
  switch (value.kind()) {
    case Kind::undefined:
      break;
    case Kind::none:
      output += "None";
      break;
    case Kind::boolean:
      output += value.truthy() ? "True" : "False";
      break;
    case Kind::integer:
      output += std::to_string(value.as_integer());
      break;
    case Kind::real:
      append_real(output, value.as_real());
      break;
    case Kind::big_integer:
    case Kind::string:
      output += value.as_string();
      break;
    case Kind::list:
    case Kind::tuple:
      output += value.is(Kind::list) ? '[' : '(';
      for (const Value& item : value.as_list()) {
        output += std::exchange(separator, ", ");
        append_quoted(output, item);
      }
      if (value.is(Kind::tuple) && value.as_list().size() == 1) output += ',';
      output += value.is(Kind::list) ? ']' : ')';
      break;
    case Kind::dictionary:
      output += '{';
      for (const auto& [key, item] : value.as_dictionary()) {
        output += std::exchange(separator, ", ");
        append_quoted(output, key);
        output += ": ";
        append_quoted(output, item);
      }
      output += '}';
      break;
    default:
      fail("a {} cannot be printed", value.kind_name());
  }
}

std::string to_text(const Value& value) {
  std::string text;
  append_text(text, value);
  return text;
}

}  // namespace pergola
