#include "text/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

namespace pergola {
namespace {

bool is_continuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

size_t valid_prefix(std::string_view text) {
  size_t offset = 0;
  while (offset < text.size()) {
    if (static_cast<uint8_t>(text[offset]) < 0x80) {
      ++offset;
    } else if (const size_t start = offset; read_character(text, offset) < 0) {
      return start;
    }
  }
  return offset;
}

size_t announced_length(char lead) {
  const auto byte = static_cast<uint8_t>(lead);
  if (byte < 0xC2 || byte > 0xF4) return 1;
  if (byte < 0xE0) return 2;
  return byte < 0xF0 ? 3 : 4;
}

int combining_class(int32_t character) { return utf8proc_get_property(character)->combining_class; }

// utf8proc_NFC would do, but it orders combining marks in quadratic time.
void append_composed(std::string& output, std::string_view run, std::vector<int32_t>& characters) {
  constexpr auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
  characters.clear();
  for (size_t offset = 0; offset < run.size();) {
    std::array<int32_t, 8> parts{};
    const auto count =
        utf8proc_decompose_char(read_character(run, offset), parts.data(), parts.size(), options, nullptr);
    characters.insert(characters.end(), parts.begin(), parts.begin() + std::max<ptrdiff_t>(count, 0));
  }
  for (auto first = characters.begin(); first != characters.end();) {
    const auto last = std::find_if(first, characters.end(), [](int32_t value) { return combining_class(value) == 0; });
    if (last - first > 1) std::ranges::stable_sort(first, last, {}, combining_class);
    first = last == first ? last + 1 : last;
  }
  characters.resize(utf8proc_normalize_utf32(characters.data(), std::ssize(characters), options));
  for (const int32_t character : characters) append_character(output, character);
}

}  // namespace

int32_t read_character(std::string_view text, size_t& offset) {
  const size_t end = std::min(text.size(), offset + announced_length(text[offset]));
  const size_t start = offset++;
  while (offset < end && is_continuation(text[offset])) ++offset;
  int32_t character = -1;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data() + start), static_cast<ptrdiff_t>(offset - start),
                   &character);
  return character;
}

void append_character(std::string& text, int32_t character) {
  std::array<uint8_t, 4> bytes{};
  text.append(reinterpret_cast<const char*>(bytes.data()), utf8proc_encode_char(character, bytes.data()));
}

bool is_valid_utf8(std::string_view text) { return valid_prefix(text) == text.size(); }

std::string to_valid_utf8(std::string_view text) {
  std::string result;
  while (true) {
    size_t offset = valid_prefix(text);
    result += text.substr(0, offset);
    if (offset == text.size()) return result;
    result += "\uFFFD";
    read_character(text, offset);
    text.remove_prefix(offset);
  }
}

size_t unfinished_character_bytes(std::string_view text) {
  for (size_t count = 1; count <= std::min<size_t>(3, text.size()); ++count) {
    const char byte = text[text.size() - count];
    if (!is_continuation(byte)) return announced_length(byte) > count ? count : 0;
  }
  return 0;
}

std::string to_nfc(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  std::vector<int32_t> characters;
  // Nothing below U+0300 changes, unless a later character joins it.
  const auto may_change = [](char byte) { return static_cast<uint8_t>(byte) >= 0xCC; };
  while (true) {
    size_t start = std::ranges::find_if(text, may_change) - text.begin();
    if (start == text.size()) return result += text;
    size_t end = start;
    while (end < text.size() && static_cast<uint8_t>(text[end]) >= 0x80) ++end;
    while (start > 0 && is_continuation(text[--start])) {
    }
    result += text.substr(0, start);
    append_composed(result, text.substr(start, end - start), characters);
    text.remove_prefix(end);
  }
}

}  // namespace pergola
