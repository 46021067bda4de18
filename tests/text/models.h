#pragma once

#include <fstream>
#include <sstream>

#include "conversations.h"
#include "formats/synthetic.h"
#include "text/chat_format.h"
#include "text/tokenizer.h"
#include "text/tool_set.h"

namespace pergola::testing {

// A small vocabulary with Qwen's markers.
inline constexpr int logit_count = 2048;

inline const TextAssets& small_assets() {
  static const TextAssets assets = synthetic_text_assets(logit_count);
  return assets;
}

inline const Tokenizer& small_tokenizer() {
  static const Tokenizer tokenizer(small_assets().vocabulary);
  return tokenizer;
}

inline Token marker(std::string_view text) { return small_tokenizer().marker(text).value(); }

inline std::string read_text(const std::string& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

inline constexpr std::string_view tools_json = R"([
  {"type": "function", "function": {"name": "write", "parameters": {"type": "object", "required": ["path", "text"],
    "properties": {"path": {"type": "string"}, "text": {"type": "string", "maxLength": 50000}}}}},
  {"type": "function", "function": {"name": "read", "parameters": {"type": "object", "required": ["start", "count"],
    "properties": {"start": {"type": "integer"}, "count": {"type": "integer"}, "unit": {"enum": ["line", "1"]}}}}},
  {"type": "function", "function": {"name": "mixed", "parameters": {"type": "object",
    "$defs": {"Node": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "object"}]}},
    "properties": {"flag": {"type": "boolean"}, "ratio": {"type": "number"}, "items": {"type": "array"},
      "label": {"type": ["string", "null"]}, "node": {"$ref": "#/$defs/Node"}, "anything": {},
      "either": {"oneOf": [{"type": "integer"}, {"type": "string"}, {"type": "array"}]}}}}},
  {"type": "function", "function": {"name": "ping", "parameters": {"type": "object", "properties": {}}}}])";

inline ReplyFormat reply_format(ThinkingStart thinking, CallSyntax syntax = CallSyntax::framed_xml) {
  return {.thinking = thinking,
          .think_open = marker("<think>"),
          .think_close = marker("</think>"),
          .padded = syntax != CallSyntax::bare_xml,
          .call_syntax = syntax,
          .tools = std::make_shared<ToolSet>(parse_json(tools_json).as_list())};
}

}  // namespace pergola::testing
