#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "text/utf8.h"

namespace pergola::jinja {
namespace {

bool starts_character(char value) {
  const auto byte = static_cast<uint8_t>(value);
  return (byte & 0xC0) != 0x80 && byte < 0xFE;
}

bool is_space(std::string_view text) {
  size_t offset = 0;
  const int32_t character = read_character(text, offset);
  if (offset != text.size()) return false;
  if (character < 0x80) return (character >= '\t' && character <= '\r') || (character >= 0x1C && character <= ' ');
  const auto category = utf8proc_category(character);
  return character == 0x85 || (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

template <typename Predicate>
std::string_view drop_left(std::string_view text, const Predicate& drops) {
  while (!text.empty() && drops(text.substr(0, next_character(text, 0)))) text.remove_prefix(next_character(text, 0));
  return text;
}

template <typename Predicate>
std::string_view drop_right(std::string_view text, const Predicate& drops) {
  while (!text.empty()) {
    size_t start = text.size() - 1;
    while (start > 0 && !starts_character(text[start])) --start;
    if (!drops(text.substr(start))) break;
    text = text.substr(0, start);
  }
  return text;
}

std::string map_characters(std::string_view text, int32_t (*map)(int32_t), char first_letter) {
  std::string result;
  result.reserve(text.size());
  for (size_t offset = 0; offset < text.size();) {
    const size_t start = offset;
    if (const char byte = text[offset]; static_cast<uint8_t>(byte) < 0x80) {
      result += byte >= first_letter && byte < first_letter + 26 ? static_cast<char>(byte ^ 0x20) : byte;
      ++offset;
    } else if (const int32_t character = read_character(text, offset); character >= 0) {
      append_character(result, map(character));
    } else {
      result += text.substr(start, offset - start);
    }
  }
  return result;
}

}  // namespace

size_t next_character(std::string_view text, size_t offset) {
  do {
    ++offset;
  } while (offset < text.size() && !starts_character(text[offset]));
  return offset;
}

size_t character_count(std::string_view text) {
  return text.empty() ? 0 : 1 + std::ranges::count_if(text.substr(1), starts_character);
}

size_t find_text(std::string_view text, std::string_view wanted, size_t from) {
  if (from > text.size()) return std::string_view::npos;
  if (wanted.empty()) return from;
  const void* found = memmem(text.data() + from, text.size() - from, wanted.data(), wanted.size());
  return found != nullptr ? static_cast<const char*>(found) - text.data() : std::string_view::npos;
}

std::string_view strip_left(std::string_view text) { return drop_left(text, is_space); }
std::string_view strip_right(std::string_view text) { return drop_right(text, is_space); }

std::string_view strip_left(std::string_view text, std::string_view characters) {
  return drop_left(text, [&](std::string_view character) { return characters.find(character) != std::string::npos; });
}

std::string_view strip_right(std::string_view text, std::string_view characters) {
  return drop_right(text, [&](std::string_view character) { return characters.find(character) != std::string::npos; });
}

std::string to_lower(std::string_view text) { return map_characters(text, utf8proc_tolower, 'A'); }
std::string to_upper(std::string_view text) { return map_characters(text, utf8proc_toupper, 'a'); }

}  // namespace pergola::jinja
