#include "text/template_traits.h"

#include "core/error.h"
#include "text/tokenizer.h"

namespace pergola {
namespace {

constexpr size_t npos = std::string::npos;

// Empty if the template refuses. `request` is JSON text with the messages and any other variables.
std::string try_render(const jinja::Template& chat_template, Dictionary variables, std::string_view request) {
  variables.set("add_generation_prompt", Value::boolean(true));
  const Value parsed = parse_json(request);
  for (const auto& [name, value] : parsed.as_dictionary()) variables.set(name, value);
  try {
    return chat_template.render(variables);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

CallSyntax probe_call_syntax(const jinja::Template& chat_template, const Dictionary& variables) {
  const std::string text = try_render(chat_template, variables, R"({
    "tools": [{"type": "function", "function": {"name": "probe", "description": "PROBE_TOOL",
                                                "parameters": {"type": "object", "properties": {}}}}],
    "messages": [{"role": "user", "content": "a"},
                 {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function",
                   "function": {"name": "probe", "arguments": {"PROBE_KEY": "b"}}}]},
                 {"role": "tool", "tool_call_id": "1", "content": "c"}]})");
  if (text.find("PROBE_TOOL") == npos || text.find("<tool_call>") == npos) return CallSyntax::none;
  if (text.find("<parameter=PROBE_KEY>\n") != npos) return CallSyntax::framed_xml;
  if (text.find("<parameter=PROBE_KEY>") != npos) return CallSyntax::bare_xml;
  return text.find("\"PROBE_KEY\"") != npos ? CallSyntax::json : CallSyntax::none;
}

TemplateTraits::TemplateTraits(const jinja::Template& chat_template, const Dictionary& variables,
                               const Tokenizer& tokenizer)
    : call_syntax(probe_call_syntax(chat_template, variables)) {
  const auto render = [&](std::string_view request) { return try_render(chat_template, variables, request); };
  capabilities.tools = call_syntax != CallSyntax::none;
  capabilities.images =
      tokenizer.marker(image_marker) &&
      render(R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})").find(image_marker) != npos;

  const std::string later = render(R"({"messages": [{"role": "user", "content": "a"},
    {"role": "assistant", "content": "PROBE_ANSWER"}, {"role": "system", "content": "PROBE_SYSTEM"},
    {"role": "user", "content": "b"}]})");
  shows_later_system = later.find("PROBE_SYSTEM", later.find("PROBE_ANSWER")) != npos;
  needs_user = render(R"({"messages": [{"role": "system", "content": "a"}]})").empty();

  constexpr std::string_view question = R"({"messages": [{"role": "user", "content": "a"}]})";
  const std::string thoughtful = render(R"({"enable_thinking": true, "messages": [{"role": "user", "content": "a"},
    {"role": "assistant", "content": "b", "reasoning_content": "c"}]})");
  capabilities.thinking = tokenizer.marker(think_open_marker) && tokenizer.marker(think_close_marker) &&
                          thoughtful.find(think_open_marker) != npos;
  capabilities.thinks_by_default = capabilities.thinking && render(question).find(think_close_marker) == npos;
  pads_thinking = thoughtful.find("<think>\n") != npos;

  Dictionary with_effort = variables;
  with_effort.set("enable_thinking", Value::boolean(true));
  const std::string plain = try_render(chat_template, with_effort, question);
  for (const char* effort : {"minimal", "low", "medium", "high", "xhigh", "max"}) {
    with_effort.set("reasoning_effort", effort);
    const std::string text = try_render(chat_template, with_effort, question);
    if (!text.empty()) efforts.emplace_back(effort);
    capabilities.effort = capabilities.effort || (!text.empty() && text != plain);
  }
}

}  // namespace pergola
