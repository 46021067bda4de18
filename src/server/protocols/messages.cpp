#include <nlohmann/json.hpp>

#include "server/protocols/reply_fields.h"
#include "server/protocols/request_fields.h"

namespace pergola::server {
namespace {

// Tool results are blocks of a user's message here, and messages of their own to the templates. They go first.
void read_message(const Field& field, GenerationRequest& request) {
  if (!field.is_object()) field.expected("an object");
  std::vector<Message>& messages = request.conversation.messages;
  const size_t count_before = messages.size();
  Message message{.role = read_role(field["role"])};
  const Field content = field["content"];
  if (!content.is_list()) message.parts = read_parts(content, request);
  for (const Field& block : content.is_list() ? content.items() : std::vector<Field>()) {
    const std::string type = block.is_object() ? block["type"].keyword() : "";
    if (type == "thinking") {
      message.reasoning += block["thinking"].text_or("");
    } else if (type == "tool_use") {
      message.tool_calls.push_back({block["id"].text_or(""), block["name"].text(), read_arguments(block["input"])});
    } else if (type == "tool_result") {
      std::vector<Part> parts = read_parts(block["content"], request);
      if (block["is_error"].boolean_or(false)) parts.insert(parts.begin(), {"Error: "});
      messages.push_back({.role = Role::tool, .parts = parts, .tool_call_id = block["tool_use_id"].text_or("")});
    } else if (block && type != "redacted_thinking") {
      message.parts.push_back(read_part(block, request));
    }
  }
  if (messages.size() == count_before || !message.parts.empty()) messages.push_back(std::move(message));
}

GenerationRequest read_messages(const Field& body) {
  GenerationRequest request = read_settings(body);
  request.choices_per_prompt = 1;
  request.thinking_by_default = false;  // Callers who did not ask for thinking read content[0].text.
  Conversation& conversation = request.conversation;
  if (auto parts = read_parts(body["system"], request); !parts.empty()) {
    conversation.messages.push_back({Role::system, std::move(parts)});
  }
  const std::vector<Field> messages = body["messages"].items();
  if (messages.empty()) body["messages"].expected("a list of at least one message");
  for (const Field& message : messages) read_message(message, request);
  for (const Field& tool : body["tools"].items()) {
    const std::string type = tool["type"].keyword();
    if (!type.empty() && type != "custom" && !tool["input_schema"]) continue;  // One that Anthropic's servers run.
    conversation.tools.push_back(tool_text(tool["name"].text(), tool["description"], tool["input_schema"]));
  }
  conversation.tool_choice = read_tool_choice(body);
  return request;
}

// A stream opens each block empty.
Json block_json(const Block& block, bool filled) {
  const std::string text = filled ? block.text : "";
  if (block.kind == Block::Kind::content) return {{"type", "text"}, {"text", text}};
  if (block.kind == Block::Kind::reasoning) {
    return {{"type", "thinking"}, {"thinking", text}, {"signature", filled ? block.id : ""}};
  }
  return {{"type", "tool_use"},
          {"id", "toolu_" + block.id},
          {"name", block.name},
          {"input", filled ? parse_object(text, "the model's tool call") : Json::object()}};
}

Json delta_json(const Block& block, const std::string& text) {
  if (block.kind == Block::Kind::content) return {{"type", "text_delta"}, {"text", text}};
  if (block.kind == Block::Kind::reasoning) return {{"type", "thinking_delta"}, {"thinking", text}};
  return {{"type", "input_json_delta"}, {"partial_json", text}};
}

Json ending_json(const Choice& choice) {
  if (choice.ending == Ending::stop_string)
    return {{"stop_reason", "stop_sequence"}, {"stop_sequence", choice.stop_string}};
  const char* reason = choice.cut_off() ? "max_tokens" : choice.ending == Ending::tool_calls ? "tool_use" : "end_turn";
  return {{"stop_reason", choice.ending ? Json(reason) : Json()}, {"stop_sequence", nullptr}};
}

Json usage_json(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.cached_tokens},
          {"output_tokens", usage.output_tokens}};
}

class MessagesWriter final : public ReplyWriter {
 public:
  using ReplyWriter::ReplyWriter;

  Json whole(const Reply& reply) override {
    const Choice& choice = reply.choices.front();
    Json message{{"id", "msg_" + reply.id},
                 {"type", "message"},
                 {"role", "assistant"},
                 {"model", reply.model},
                 {"content", Json::array()}};
    for (const Block& block : choice.blocks) {
      // `input` has to be an object, and would make half a call look like a whole one.
      if (block.kind != Block::Kind::call || block.whole) message["content"].push_back(block_json(block, true));
    }
    message.update(ending_json(choice));
    message["usage"] = usage_json(reply.usage());
    if (choice.ending) message["timings"] = timings_json(choice.timings);
    return message;
  }

  void begin(const Reply& reply) override { emit_named({{"type", "message_start"}, {"message", whole(reply)}}); }

  void update(const Reply& reply, const Update& update) override {
    for (const Change& change : update.changes) {
      const Block& block = reply.choices.front().blocks[change.block];
      const auto emit_delta = [&](const Json& delta) {
        emit_named({{"type", "content_block_delta"}, {"index", change.block}, {"delta", delta}});
      };
      if (change.kind == Change::Kind::open) {
        emit_named(
            {{"type", "content_block_start"}, {"index", change.block}, {"content_block", block_json(block, false)}});
      } else if (change.kind == Change::Kind::extend) {
        emit_delta(delta_json(block, change.text));
      } else {
        if (block.kind == Block::Kind::reasoning) emit_delta({{"type", "signature_delta"}, {"signature", block.id}});
        emit_named({{"type", "content_block_stop"}, {"index", change.block}});
      }
    }
  }

  void keep_alive(const Reply& /*reply*/) override { emit_named({{"type", "ping"}}); }

  void end(const Reply& reply) override {
    const Choice& choice = reply.choices.front();
    emit_named({{"type", "message_delta"},
                {"delta", ending_json(choice)},
                {"usage", usage_json(reply.usage())},
                {"timings", timings_json(choice.timings)}});
    emit_named({{"type", "message_stop"}});
  }

  void fail(const Reply& /*reply*/, const Failure& failure) override { emit_named(failure.anthropic_json()); }
};

}  // namespace

const Protocol messages_protocol{read_messages, make_writer<MessagesWriter>};

}  // namespace pergola::server
