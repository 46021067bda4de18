#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace pergola::server {

// Some crafted inputs take the parser quadratic time.
inline constexpr size_t max_markdown_bytes = size_t{128} << 10;

// HTML for untrusted Markdown. Tags in it are shown as text, pictures become links, and script links go nowhere.
std::string render_markdown(std::string_view text);

}  // namespace pergola::server
