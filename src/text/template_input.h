#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/conversation.h"
#include "text/value.h"

namespace pergola {

class Tokenizer;
struct TemplateTraits;

// Text is whole UTF-8 when it reaches a template, so two bytes that UTF-8 never has are free to carry notes through it.
//
// The first is put inside a marker that must stay text, and is taken out again just before tokenizing.
inline constexpr char marker_breaker = '\xFF';

// A conversation, mended into what this template will render.
class TemplateInput {
 public:
  struct Prefill {
    std::string reasoning;
    std::string answer;
  };

  TemplateInput(const Conversation& conversation, const TemplateTraits& traits, const Tokenizer& tokenizer);

  // Undoes, in the rendered text, the disguises under which some messages had to pass the template.
  static std::string restore(std::string text);

  Value::List messages;
  Value::List tools;         // As declared, for reading calls.
  Value::List shown_tools;   // For the template.
  std::vector<Part> images;  // In the order of their placeholders.
  std::optional<Prefill> prefill;

 private:
  enum class Trust : uint8_t { none, plain_markers };

  std::string protect(std::string_view text, Trust trust) const;
  Value protect_all(const Value& value, Trust trust) const;
  Value content(const std::vector<Part>& parts, Trust trust, std::string_view before = {}, std::string_view after = {});
  Value arguments(const ToolCall& call) const;
  void read_tools(const Conversation& conversation);
  void add_opening(const std::vector<std::string>& texts);
  void add_later_system(const Message& message);
  void add_assistant(const Message& message);
  void add_tool_result(const Message& message);

  const TemplateTraits& traits_;
  const Tokenizer& tokenizer_;
};

}  // namespace pergola
