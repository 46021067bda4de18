#include "server/page/markdown.h"

#include <cmark-gfm-extension_api.h>
#include <cmark-gfm.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

// Its own header includes a config.h that the library does not install.
extern "C" void cmark_gfm_core_extensions_ensure_registered();

namespace pergola::server {
namespace {

// The library's time and memory grow with the square of a table's size, and of the depth of lists and emphasis.
bool is_tame(std::string_view text) {
  constexpr size_t most_bytes = size_t{128} << 10;
  constexpr size_t most_cells = 100'000;
  constexpr size_t most_marks_in_line = 256;
  if (text.size() > most_bytes) return false;
  const auto ends_line = [](char byte) { return byte == '\n' || byte == '\r'; };
  const auto line_count = static_cast<size_t>(std::ranges::count_if(text, ends_line)) + 1;
  size_t bars = 0;
  size_t marks = 0;
  char previous = 0;
  for (const char byte : text) {
    if (ends_line(byte)) bars = marks = 0;
    if (byte == '|') ++bars;
    if (byte == '>' || (byte != previous && std::string_view("*_-+[").find(byte) != std::string_view::npos)) ++marks;
    if (bars * line_count > most_cells || marks > most_marks_in_line) return false;
    previous = byte;
  }
  return true;
}

// The library's safe mode would drop tags, and with them a part of what the model wrote, such as `vector<int>`.
cmark_node* harmless_twin(cmark_node* node) {
  const cmark_node_type type = cmark_node_get_type(node);
  if (type == CMARK_NODE_HTML_INLINE || type == CMARK_NODE_HTML_BLOCK) {
    cmark_node* text = cmark_node_new(type == CMARK_NODE_HTML_INLINE ? CMARK_NODE_TEXT : CMARK_NODE_CODE_BLOCK);
    cmark_node_set_literal(text, cmark_node_get_literal(node));
    return text;
  }
  if (type != CMARK_NODE_IMAGE) return nullptr;
  cmark_node* link = cmark_node_new(CMARK_NODE_LINK);
  cmark_node_set_url(link, cmark_node_get_url(node));
  while (cmark_node* child = cmark_node_first_child(node)) {
    if (cmark_node_append_child(link, child) == 0) break;
  }
  if (cmark_node_first_child(link) == nullptr) {
    cmark_node* label = cmark_node_new(CMARK_NODE_TEXT);
    cmark_node_set_literal(label, cmark_node_get_url(node));
    cmark_node_append_child(link, label);
  }
  return link;
}

}  // namespace

std::optional<std::string> render_markdown(std::string_view text) {
  if (!is_tame(text)) return std::nullopt;
  // Attaching extensions changes the library's global tables.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  constexpr int options = CMARK_OPT_HARDBREAKS | CMARK_OPT_STRIKETHROUGH_DOUBLE_TILDE;
  cmark_gfm_core_extensions_ensure_registered();
  const std::unique_ptr<cmark_parser, decltype(&cmark_parser_free)> parser(cmark_parser_new(options),
                                                                           cmark_parser_free);
  for (const char* name : {"table", "strikethrough"}) {
    cmark_parser_attach_syntax_extension(parser.get(), cmark_find_syntax_extension(name));
  }
  cmark_parser_feed(parser.get(), text.data(), text.size());
  const std::unique_ptr<cmark_node, decltype(&cmark_node_free)> root(cmark_parser_finish(parser.get()),
                                                                     cmark_node_free);

  std::vector<cmark_node*> nodes;
  const std::unique_ptr<cmark_iter, decltype(&cmark_iter_free)> walk(cmark_iter_new(root.get()), cmark_iter_free);
  while (cmark_iter_next(walk.get()) != CMARK_EVENT_DONE) {
    if (cmark_iter_get_event_type(walk.get()) == CMARK_EVENT_ENTER) nodes.push_back(cmark_iter_get_node(walk.get()));
  }
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (cmark_node* twin = harmless_twin(*node)) cmark_node_free(cmark_node_replace(*node, twin) != 0 ? *node : twin);
  }
  const std::unique_ptr<char, decltype(&std::free)> html(
      cmark_render_html(root.get(), options, cmark_parser_get_syntax_extensions(parser.get())), std::free);
  return html.get();
}

}  // namespace pergola::server
