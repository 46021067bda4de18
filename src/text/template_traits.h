#pragma once

#include <string>
#include <vector>

#include "text/chat_format.h"
#include "text/jinja/template.h"

namespace pergola {

inline constexpr std::string_view turn_start_marker = "<|im_start|>";
inline constexpr std::string_view image_marker = "<|image_pad|>";
inline constexpr std::string_view think_open_marker = "<think>";
inline constexpr std::string_view think_close_marker = "</think>";

// What a chat template can do, learnt by rendering small conversations with it.
struct TemplateTraits {
  TemplateTraits(const jinja::Template& chat_template, const Dictionary& variables, const Tokenizer& tokenizer);

  ChatFormat::Capabilities capabilities;
  CallSyntax call_syntax = CallSyntax::none;
  bool pads_thinking = false;
  bool shows_later_system = false;
  bool needs_user = false;
  std::vector<std::string> efforts;  // Those that it accepts.
};

// Some templates let a variable choose the syntax.
CallSyntax probe_call_syntax(const jinja::Template& chat_template, const Dictionary& variables);

}  // namespace pergola
