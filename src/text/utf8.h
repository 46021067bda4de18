#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace pergola {

bool is_valid_utf8(std::string_view text);

// Puts U+FFFD in place of each broken sequence.
std::string to_valid_utf8(std::string_view text);

// The number of bytes at the end that begin a character and do not finish it.
size_t unfinished_character_bytes(std::string_view text);

// Unicode's composed normal form of valid UTF-8.
std::string to_nfc(std::string_view text);

// The character that starts at `offset`, which moves past it. A broken sequence reads as -1.
int32_t read_character(std::string_view text, size_t& offset);
void append_character(std::string& text, int32_t character);

}  // namespace pergola
