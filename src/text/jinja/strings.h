#pragma once

#include <string>
#include <string_view>

// Python's string operations, on UTF-8. The bytes FE and FF, which UTF-8 never has and which prompts use as marks,
// belong to the character before them.
namespace pergola::jinja {

size_t next_character(std::string_view text, size_t offset);
size_t character_count(std::string_view text);

// In time linear in both lengths.
size_t find_text(std::string_view text, std::string_view wanted, size_t from = 0);

// These remove Unicode whitespace, or the given characters.
std::string_view strip_left(std::string_view text);
std::string_view strip_right(std::string_view text);
std::string_view strip_left(std::string_view text, std::string_view characters);
std::string_view strip_right(std::string_view text, std::string_view characters);
inline std::string_view strip(std::string_view text) { return strip_right(strip_left(text)); }

std::string to_lower(std::string_view text);
std::string to_upper(std::string_view text);

}  // namespace pergola::jinja
