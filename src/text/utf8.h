#pragma once

#include <string>
#include <string_view>

namespace pergola {

bool is_valid_utf8(std::string_view text);

// Puts U+FFFD in place of each broken sequence.
std::string to_valid_utf8(std::string_view text);

// The number of bytes at the end that begin a character and do not finish it.
size_t unfinished_character_bytes(std::string_view text);

}  // namespace pergola
