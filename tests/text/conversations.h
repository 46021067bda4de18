#pragma once

#include "text/conversation.h"
#include "text/value.h"

namespace pergola::testing {

inline Message message_from(const Value& json, int& image_count) {
  const std::string& role = json["role"].as_string();
  Message message{.reasoning = to_text(json["reasoning_content"]), .tool_call_id = to_text(json["tool_call_id"])};
  if (role == "system" || role == "developer") message.role = Role::system;
  if (role == "assistant") message.role = Role::assistant;
  if (role == "tool") message.role = Role::tool;

  const Value& content = json["content"];
  if (content.is_string()) message.parts.push_back({content.as_string()});
  for (const Value& part : content.is_list() ? content.as_list() : Value::List()) {
    const int tokens = part["tokens"].is_defined() ? static_cast<int>(part["tokens"].as_integer()) : 1;
    message.parts.push_back(part["text"].is_string() ? Part{part["text"].as_string()}
                                                     : Part{"", image_count++, tokens});
  }
  for (const Value& call : json["tool_calls"].is_list() ? json["tool_calls"].as_list() : Value::List()) {
    const Value& arguments = call["function"]["arguments"];
    message.tool_calls.push_back({to_text(call["id"]), call["function"]["name"].as_string(),
                                  arguments.is_string() ? arguments.as_string() : to_json(arguments)});
  }
  return message;
}

// From OpenAI's `messages` and `tools`, with `thinking` and the template's `variables` beside them. An image part may
// give its number of `tokens`.
inline Conversation conversation_from(const Value& request) {
  Conversation conversation;
  int image_count = 0;
  for (const Value& json : request["messages"].as_list())
    conversation.messages.push_back(message_from(json, image_count));
  if (request["tools"].is_list()) {
    for (const Value& tool : request["tools"].as_list()) conversation.tools.push_back(to_json(tool));
  }
  if (request["thinking"].is_defined()) conversation.thinking = request["thinking"].truthy();
  if (request["variables"].is_defined()) conversation.template_variables = to_json(request["variables"]);
  return conversation;
}

}  // namespace pergola::testing
