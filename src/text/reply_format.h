#pragma once

#include <memory>
#include <string>

#include "core/numeric.h"
#include "text/conversation.h"

namespace pergola {

class ToolSet;

enum class ThinkingStart : uint8_t {
  never,     // The reply is all answer.
  optional,  // The reply may open a think block with its first token.
  inside,    // The prompt opened the block.
};

enum class CallSyntax : uint8_t {
  none,
  framed_xml,  // Qwen's: <function=NAME> and <parameter=KEY>, with a newline on each side of a value.
  bare_xml,    // MiMo's: the same tags with no newlines.
  json,        // {"name": NAME, "arguments": {...}}
};

// How to read what the model writes after one prompt. The default suits a raw completion: everything is content.
struct ReplyFormat {
  ThinkingStart thinking = ThinkingStart::never;
  Token think_open = -1;
  Token think_close = -1;
  // The template sets thinking, answer and calls apart with newlines, which belong to none of them.
  bool padded = false;
  // Cleared, thinking and its tags stay in the content (reasoning_format "none").
  bool separate_reasoning = true;
  std::string answer_prefix;  // The start of the answer, if the prompt ends with that.

  CallSyntax call_syntax = CallSyntax::none;
  std::shared_ptr<const ToolSet> tools;  // Null if none were declared; then calls stay text.
  ToolChoice tool_choice;
};

}  // namespace pergola
