#include "text/template_input.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <unordered_map>

#include "core/error.h"
#include "core/strings.h"
#include "text/jinja/strings.h"
#include "text/template_traits.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

namespace pergola {
namespace {

constexpr size_t npos = std::string::npos;

// The second spare byte marks disguises. A later system message passes as a user message in a tool response's tags,
// which templates render in place and do not count as a question. A missing user turn is stood in for, then cut out.
constexpr char note = '\xFE';
constexpr std::string_view result_open = "<tool_response>";
constexpr std::string_view result_close = "</tool_response>";
constexpr char system_opens = '(';
constexpr char system_closes = ')';
constexpr char stand_in_user = '?';

bool is_image(const Part& part) { return part.image >= 0; }

std::string joined_text(const std::vector<Part>& parts) {
  std::string text;
  for (const Part& part : parts) text += part.text;
  return text;
}

// Claude Code's billing line differs on each request, and would spoil every cache hit.
std::vector<Part> system_parts(const Message& message) {
  std::vector<Part> parts;
  for (Part part : message.parts) {
    if (trim(part.text).starts_with("x-anthropic-billing-header:")) {
      const size_t line_end = part.text.find('\n', part.text.find(':'));
      part.text.erase(0, part.text.find_first_not_of("\r\n", line_end));
    }
    if (part.text.empty() && !is_image(part)) continue;
    if (!parts.empty() && !is_image(part) && !is_image(parts.back()) && !parts.back().text.ends_with('\n')) {
      parts.back().text += '\n';
    }
    parts.push_back(std::move(part));
  }
  return parts;
}

// Finds thinking that a client left in the text. Without the opening tag, the closing one must have its own line: an
// answer may well mention it.
TemplateInput::Prefill separate_thinking(const Message& message) {
  std::string text = joined_text(message.parts);
  const bool opens = trim(text).starts_with(think_open_marker);
  const size_t close = text.find(think_close_marker);
  const size_t after = close == npos ? text.size() : close + think_close_marker.size();
  const bool on_own_line =
      close != npos && (close == 0 || text[close - 1] == '\n') && (after == text.size() || text[after] == '\n');
  if (!message.reasoning.empty() || (!opens && !on_own_line)) return {message.reasoning, std::move(text)};
  const size_t start = opens ? text.find(think_open_marker) + think_open_marker.size() : 0;
  return {std::string(jinja::strip_left(std::string_view(text).substr(start, close - start), "\n")),
          std::string(jinja::strip_left(std::string_view(text).substr(after), "\n"))};
}

// The prompt carries no ids, so only their order ties results to calls.
std::vector<const Message*> with_results_in_call_order(const std::vector<Message>& messages) {
  std::vector<const Message*> ordered;
  ordered.reserve(messages.size());
  for (const Message& message : messages) ordered.push_back(&message);
  for (auto caller = ordered.begin(); caller != ordered.end(); ++caller) {
    if ((*caller)->tool_calls.size() < 2) continue;
    std::unordered_map<std::string_view, size_t> places;
    for (const ToolCall& call : (*caller)->tool_calls) places.emplace(call.id, places.size());
    const auto end =
        std::find_if(caller + 1, ordered.end(), [](const Message* next) { return next->role != Role::tool; });
    if (std::all_of(caller + 1, end, [&](const Message* result) { return places.contains(result->tool_call_id); })) {
      std::ranges::stable_sort(caller + 1, end, {},
                               [&](const Message* result) { return places.at(result->tool_call_id); });
    }
  }
  return ordered;
}

Value turn(const char* role, Value content) { return Dictionary{{"role", role}, {"content", std::move(content)}}; }

}  // namespace

TemplateInput::TemplateInput(const Conversation& conversation, const TemplateTraits& traits, const Tokenizer& tokenizer)
    : traits_(traits), tokenizer_(tokenizer) {
  if (conversation.messages.empty()) throw RequestError("messages", "there are no messages");
  read_tools(conversation);

  const std::vector<const Message*> ordered = with_results_in_call_order(conversation.messages);
  std::span<const Message* const> rest = ordered;
  if (const Message& last = *rest.back();
      conversation.continue_final_message && last.role == Role::assistant && last.tool_calls.empty()) {
    const Prefill text = separate_thinking(last);
    prefill = {protect(text.reasoning, Trust::none), protect(text.answer, Trust::plain_markers)};
    rest = rest.first(rest.size() - 1);
  }

  std::vector<std::string> opening;
  for (; !rest.empty() && rest[0]->role == Role::system && std::ranges::none_of(rest[0]->parts, is_image);
       rest = rest.subspan(1)) {
    opening.push_back(joined_text(system_parts(*rest[0])));
    if (opening.back().empty() && !joined_text(rest[0]->parts).empty()) opening.pop_back();
  }
  add_opening(opening);

  const bool has_user = std::ranges::any_of(rest, [](const Message* message) { return message->role == Role::user; });
  // Qwen's templates give a tool result no turn of its own if it is the very first message.
  if ((traits.needs_user && !has_user) || (messages.empty() && (rest.empty() || rest[0]->role == Role::tool))) {
    messages.push_back(turn("user", std::string{note, stand_in_user}));
  }
  for (const Message* message : rest) {
    if (message->role == Role::user) messages.push_back(turn("user", content(message->parts, Trust::none)));
    if (message->role == Role::system) add_later_system(*message);
    if (message->role == Role::assistant) add_assistant(*message);
    if (message->role == Role::tool) add_tool_result(*message);
  }
}

std::string TemplateInput::protect(std::string_view text, Trust trust) const {
  std::string clean = to_valid_utf8(text);
  std::string result;
  size_t copied = 0;
  for (auto match = tokenizer_.find_marker(clean); match; match = tokenizer_.find_marker(clean, match->offset + 1)) {
    if (trust == Trust::plain_markers && !tokenizer_.is_special(match->token)) continue;
    const size_t cut = jinja::next_character(clean, match->offset);
    result.append(clean, copied, cut - copied) += marker_breaker;
    copied = cut;
  }
  return copied == 0 ? std::move(clean) : std::move(result.append(clean, copied));
}

Value TemplateInput::protect_all(const Value& value, Trust trust) const {
  if (value.is_string()) return protect(value.as_string(), trust);
  if (value.is_list()) {
    Value::List items;
    for (const Value& item : value.as_list()) items.push_back(protect_all(item, trust));
    return items;
  }
  if (!value.is_dictionary()) return value;
  Dictionary entries;
  for (const auto& [key, item] : value.as_dictionary()) entries.set(protect(key, trust), protect_all(item, trust));
  return entries;
}

// A string, or a list of parts where there are images.
Value TemplateInput::content(const std::vector<Part>& parts, Trust trust, std::string_view before,
                             std::string_view after) {
  Value::List items;
  std::string text;
  const auto finished_text = [&] {
    return std::string(std::exchange(before, {})) + protect(std::exchange(text, {}), trust);
  };
  const auto text_item = [](std::string whole) { return Dictionary{{"type", "text"}, {"text", std::move(whole)}}; };
  for (const Part& part : parts) {
    if (!is_image(part)) {
      text += part.text;
    } else if (part.image_token_count <= 0 || !traits_.capabilities.images) {
      text += "[An image was left out here, because this model cannot see images.]";
    } else {
      items.emplace_back(text_item(finished_text()));
      items.emplace_back(Dictionary{{"type", "image"}});
      images.push_back(part);
    }
  }
  std::string last = finished_text().append(after);
  if (items.empty()) return last;
  items.emplace_back(text_item(std::move(last)));
  return items;
}

void TemplateInput::read_tools(const Conversation& conversation) {
  for (const std::string& text : conversation.tools) {
    const Value tool = parse_json(text);
    if (!tool.is_dictionary()) {
      throw RequestError("tools", fmt::format("tools[{}] is not a JSON object, or nests too deeply", tools.size()));
    }
    tools.push_back(tool);
    const bool may_hide_marker = text.find("\\u") != npos || text.find("\\/") != npos || tokenizer_.find_marker(text);
    shown_tools.push_back(may_hide_marker ? protect_all(tool, Trust::none) : tool);
  }
}

void TemplateInput::add_opening(const std::vector<std::string>& texts) {
  std::string text;
  const auto add = [&](const std::string& paragraph) {
    text += text.empty() || paragraph.empty() ? paragraph : "\n\n" + paragraph;
  };
  for (const std::string& paragraph : texts) add(protect(paragraph, Trust::plain_markers));
  // A template that knows no tools would drop them, so they and their calls are written into the messages instead.
  if (!traits_.capabilities.tools && !shown_tools.empty()) {
    add("You can call these tools:");
    for (const Value& tool : std::exchange(shown_tools, {})) text += "\n" + to_json(tool);
    add("To call one, write:\n<tool_call>\n{\"name\": NAME, \"arguments\": {...}}\n</tool_call>");
  }
  if (!texts.empty() || !text.empty()) messages.push_back(turn("system", std::move(text)));
}

void TemplateInput::add_later_system(const Message& message) {
  const std::vector<Part> parts = system_parts(message);
  if (parts.empty()) return;
  if (std::ranges::any_of(parts, is_image) || !traits_.shows_later_system) {
    const std::string before = std::string(result_open) + note + system_opens;
    const std::string after = std::string{note, system_closes}.append(result_close);
    messages.push_back(turn("user", content(parts, Trust::plain_markers, before, after)));
  } else {
    messages.push_back(turn("system", content(parts, Trust::plain_markers)));
  }
}

Value TemplateInput::arguments(const ToolCall& call) const {
  Value value = parse_json(call.arguments);
  if (value.is_string()) value = parse_json(value.as_string());  // Some clients encode twice.
  if (trim(call.arguments).empty() || value.is(Value::Kind::none)) return Dictionary();
  return protect_all(value.is_dictionary() ? value : Dictionary{{"arguments", call.arguments}}, Trust::plain_markers);
}

void TemplateInput::add_assistant(const Message& message) {
  const auto [reasoning, answer] = separate_thinking(message);
  std::vector<Part> parts = {{.text = answer}};
  std::ranges::copy_if(message.parts, std::back_inserter(parts), is_image);

  Value::List calls;
  std::string written_calls;
  for (const ToolCall& call : message.tool_calls) {
    const Value function = Dictionary{{"name", protect(call.name, Trust::none)}, {"arguments", arguments(call)}};
    if (traits_.capabilities.tools) {
      calls.emplace_back(
          Dictionary{{"id", protect(call.id, Trust::none)}, {"type", "function"}, {"function", function}});
    } else {
      if (!answer.empty() || !written_calls.empty()) written_calls += '\n';
      written_calls += "<tool_call>\n" + to_json(function) + "\n</tool_call>";
    }
  }

  Dictionary entries{{"role", "assistant"}, {"content", content(parts, Trust::plain_markers, {}, written_calls)}};
  // Given even an empty one, templates do not look for thinking in the answer.
  if (!reasoning.empty() || answer.find(think_close_marker) != npos) {
    entries.set("reasoning_content", protect(reasoning, Trust::none));
  }
  if (!calls.empty()) entries.set("tool_calls", std::move(calls));
  messages.emplace_back(std::move(entries));
}

void TemplateInput::add_tool_result(const Message& message) {
  if (!traits_.capabilities.tools) {
    messages.push_back(turn("user", content(message.parts, Trust::none, "<tool_response>\n", "\n</tool_response>")));
    return;
  }
  messages.emplace_back(Dictionary{{"role", "tool"},
                                   {"content", content(message.parts, Trust::none)},
                                   {"tool_call_id", protect(message.tool_call_id, Trust::none)}});
}

std::string TemplateInput::restore(std::string text) {
  if (text.find(note) == npos) return text;
  std::string result;
  std::string_view rest = text;
  const auto drop_suffix = [&](std::string_view suffix) {
    const bool found = result.ends_with(suffix);
    if (found) result.resize(result.size() - suffix.size());
    return found;
  };
  for (size_t mark = rest.find(note); mark != npos && mark + 1 < rest.size(); mark = rest.find(note)) {
    result += rest.substr(0, mark);
    const char kind = rest[mark + 1];
    rest.remove_prefix(mark + 2);
    if (kind == system_opens) {
      drop_suffix(result_open);
      if (drop_suffix("user\n")) result += "system\n";
      rest = jinja::strip_left(rest);
    } else if (kind == system_closes) {
      result.resize(jinja::strip_right(result).size());
      if (rest.starts_with(result_close)) rest.remove_prefix(result_close.size());
    } else if (drop_suffix(std::string(turn_start_marker) + "user\n")) {
      rest.remove_prefix(std::min(rest.find(turn_start_marker), rest.size()));
    }
  }
  return result += rest;
}

}  // namespace pergola
