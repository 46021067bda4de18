#include <nlohmann/json.hpp>

#include "server/protocols/reply_fields.h"
#include "server/protocols/request_fields.h"

namespace pergola::server {
namespace {

Message read_message(const Field& field, GenerationRequest& request) {
  if (!field.is_object()) field.expected("an object");
  Message message{.role = read_role(field["role"]),
                  .parts = read_parts(field["content"], request),
                  .reasoning = read_text(field.first_of({"reasoning_content", "reasoning"})),
                  .tool_call_id = field["tool_call_id"].text_or("")};
  for (const Field& call : field["tool_calls"].items()) {
    const Field function = call["function"] ? call["function"] : call;
    message.tool_calls.push_back(
        {call["id"].text_or(""), function["name"].text(), read_arguments(function["arguments"])});
  }
  return message;
}

GenerationRequest read_chat(const Field& body) {
  GenerationRequest request = read_settings(body);
  Conversation& conversation = request.conversation;
  for (const Field& message : body["messages"].items()) conversation.messages.push_back(read_message(message, request));
  if (conversation.messages.empty()) body["messages"].expected("a list of at least one message");
  for (const Field& tool : body["tools"].items()) {
    const Field function = tool["function"] || !tool["name"] ? tool["function"] : tool;
    conversation.tools.push_back(tool_text(function["name"].text(), function["description"], function["parameters"]));
  }
  if (!body["functions"].items().empty()) body["functions"].refuse("this form is retired; send them as tools");
  conversation.tool_choice = read_tool_choice(body);
  body["add_generation_prompt"].read_boolean(conversation.add_generation_prompt);
  body["continue_final_message"].read_boolean(conversation.continue_final_message);
  conversation.response_prefix = body["response_prefix"].text_or("");
  return request;
}

Json call_json(const Block& block, const std::string& arguments) {
  return {
      {"id", "call_" + block.id}, {"type", "function"}, {"function", {{"name", block.name}, {"arguments", arguments}}}};
}

class ChatWriter final : public ChoicesWriter {
 public:
  explicit ChatWriter(const WriterContext& context)
      : ChoicesWriter(context, {"chatcmpl-", "chat.completion", "chat.completion.chunk"}) {}

  void begin(const Reply& reply) override {
    for (int i = 0; i < std::ssize(reply.choices); ++i) {
      emit_piece(reply, i, {{"delta", {{"role", "assistant"}, {"content", ""}}}});
    }
  }

 private:
  Json whole_choice(const Choice& choice) override {
    const std::string content = choice.joined(Block::Kind::content);
    Json message{{"role", "assistant"}, {"content", content}};
    if (const auto text = choice.joined(Block::Kind::reasoning); !text.empty()) message["reasoning_content"] = text;
    for (const Block& block : choice.blocks) {
      if (block.kind == Block::Kind::call) message["tool_calls"].push_back(call_json(block, block.text));
    }
    if (message.contains("tool_calls") && content.empty()) message["content"] = nullptr;
    return {{"message", std::move(message)}};
  }

  Json piece(const Choice& choice, const Change& change) override {
    const Block& block = choice.blocks[change.block];
    if (block.kind != Block::Kind::call) {
      if (change.kind != Change::Kind::extend) return nullptr;
      return {{"delta", {{block.kind == Block::Kind::content ? "content" : "reasoning_content", change.text}}}};
    }
    if (change.kind == Change::Kind::close) return nullptr;
    Json call =
        change.kind == Change::Kind::open ? call_json(block, "") : Json{{"function", {{"arguments", change.text}}}};
    call["index"] = block.call;
    return {{"delta", {{"tool_calls", Json::array({std::move(call)})}}}};
  }

  Json empty_piece() const override { return {{"delta", Json::object()}}; }

  Json log_probabilities(const Choice& choice, size_t first) override {
    return {{"content", log_probabilities_json(choice, first, context().tokenizer)}};
  }
};

}  // namespace

const Protocol chat_protocol{read_chat, make_writer<ChatWriter>};

}  // namespace pergola::server
