#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace pergola::server {

// HTML for untrusted Markdown. Tags in it are shown as text, pictures become links, and script links go nowhere.
// Nothing for a text that is too long or too intricate.
std::optional<std::string> render_markdown(std::string_view text);

}  // namespace pergola::server
