#include <nlohmann/json.hpp>

#include "server/protocols/request_fields.h"
#include "server/protocols/responses_request.h"

namespace pergola::server {
namespace {

void add_tool(const Field& tool, const std::string& group, ResponsesTools& tools) {
  const std::string type = tool["type"].keyword();
  if (type != "function" && type != "custom" && !type.empty()) return;  // One that OpenAI's servers run.
  const Field function = tool["function"] ? tool["function"] : tool;
  const std::string flat = ResponsesTools::flat_name(group, function["name"].text());
  tools.origins[flat] = {function["name"].text(), group, type == "custom"};
  if (type != "custom") return tools.texts.push_back(tool_text(flat, function["description"], function["parameters"]));

  std::string description = "The tool's input, as plain text.";
  if (const Field grammar = tool["format"]["definition"])
    description += " It must follow this grammar:\n" + grammar.text();
  const Json parameters{
      {"type", "object"},
      {"properties", {{ResponsesTools::custom_parameter, {{"type", "string"}, {"description", description}}}}},
      {"required", Json::array({ResponsesTools::custom_parameter})}};
  tools.texts.push_back(tool_text(flat, tool["description"], Field(parameters)));
}

// Adjacent items of the assistant's form one turn.
Message& assistant_turn(std::vector<Message>& messages) {
  if (messages.empty() || messages.back().role != Role::assistant) messages.push_back({.role = Role::assistant});
  return messages.back();
}

void read_item(const Field& item, GenerationRequest& request) {
  if (!item.is_object()) item.expected("an object");
  std::vector<Message>& messages = request.conversation.messages;
  const std::string type = item["type"].keyword();
  if (type.empty() || type == "message") {
    const Role role = read_role(item["role"]);
    std::vector<Part> parts = read_parts(item["content"], request);
    Message& message = role == Role::assistant ? assistant_turn(messages) : messages.emplace_back(role);
    if (!message.parts.empty()) message.parts.push_back({"\n\n"});
    std::ranges::move(parts, std::back_inserter(message.parts));
  } else if (type == "reasoning") {
    std::string text = read_text(item["content"]);
    // Some clients keep only the encrypted form, which for this server is the text itself.
    const std::string kept = item["encrypted_content"].text_or("");
    if (text.empty() && kept.starts_with(kept_reasoning_prefix)) text = kept.substr(kept_reasoning_prefix.size());
    if (text.empty()) text = read_text(item["summary"], "\n\n");
    if (!text.empty()) assistant_turn(messages).reasoning += text;
  } else if (type == "function_call" || type == "custom_tool_call") {
    const std::string arguments = type == "function_call"
                                      ? read_arguments(item["arguments"])
                                      : to_text({{ResponsesTools::custom_parameter, item["input"].text_or("")}});
    const std::string name = ResponsesTools::flat_name(item["namespace"].text_or(""), item["name"].text());
    assistant_turn(messages).tool_calls.push_back({item["call_id"].text_or(""), name, arguments});
  } else if (type.ends_with("_output")) {
    const Field output = item["output"];
    std::vector<Part> parts =
        output.is_object() ? std::vector<Part>{{output.object_text()}} : read_parts(output, request);
    messages.push_back({.role = Role::tool, .parts = std::move(parts), .tool_call_id = item["call_id"].text_or("")});
  } else if (type == "item_reference") {
    item.refuse("this server stores no items; send them whole, with store set to false");
  } else if (type.ends_with("_call")) {
    // A hosted tool's call, from a history that began on another server.
    const std::string name = type.substr(0, type.rfind('_'));
    assistant_turn(messages).tool_calls.push_back({item["call_id"].text_or(""), name, read_arguments(item["action"])});
  } else {
    messages.push_back({Role::system, {read_part(item, request)}});
  }
}

}  // namespace

ResponsesTools::ResponsesTools(const Field& tools) {
  for (const Field& tool : tools.items()) {
    if (tool["type"].keyword() != "namespace") {
      add_tool(tool, "", *this);
      continue;
    }
    for (const Field& member : tool["tools"].items()) add_tool(member, tool["name"].text(), *this);
  }
}

std::string ResponsesTools::flat_name(const std::string& group, const std::string& name) {
  return group.empty() || group.ends_with("__") ? group + name : group + "__" + name;
}

ResponsesTools::Origin ResponsesTools::origin_of(const std::string& flat) const {
  const auto found = origins.find(flat);
  return found == origins.end() ? Origin{flat} : found->second;
}

GenerationRequest read_responses_request(const Field& body) {
  GenerationRequest request = read_settings(body);
  request.choices_per_prompt = 1;
  for (const Field& stored : {body["previous_response_id"], body["conversation"]}) {
    if (stored) stored.refuse("this server stores no responses; send the whole conversation in input");
  }
  for (const Field& included : body["include"].items()) {
    if (included.keyword().ends_with(".logprobs")) request.top_token_count = std::max(request.top_token_count, 0);
  }
  Conversation& conversation = request.conversation;
  if (const std::string instructions = read_text(body["instructions"], "\n"); !instructions.empty()) {
    conversation.messages.push_back({Role::system, {{instructions}}});
  }
  const Field input = body["input"];
  if (input.is_text()) {
    conversation.messages.push_back({Role::user, {{input.text()}}});
  } else {
    for (const Field& item : input.items()) read_item(item, request);
  }
  if (conversation.messages.empty()) input.expected("a string or a list of at least one item");

  ResponsesTools tools(body["tools"]);
  conversation.tools = std::move(tools.texts);
  ToolChoice& choice = conversation.tool_choice = read_tool_choice(body);
  if (choice.kind == ToolChoice::Kind::named) {
    choice.name = ResponsesTools::flat_name(body["tool_choice"]["namespace"].text_or(""), choice.name);
  }
  return request;
}

}  // namespace pergola::server
