#include <nlohmann/json.hpp>

#include "server/protocols/reply_fields.h"
#include "server/protocols/responses_request.h"

namespace pergola::server {
namespace {

// Gives the text of the one string in {"input": "..."} as that JSON arrives in pieces.
class StringArgument {
 public:
  std::string add(std::string_view piece) {
    std::string text;
    for (const char byte : piece) {
      if (!escape_.empty() || byte == '\\') {
        escape_ += byte;
        const Json decoded = Json::parse('"' + escape_ + '"', nullptr, false);
        if (decoded.is_discarded()) continue;
        if (quote_count_ == value_quote) text += decoded.get<std::string>();
        escape_.clear();
      } else if (byte == '"') {
        ++quote_count_;
      } else if (quote_count_ == value_quote) {
        text += byte;
      }
    }
    return text;
  }

 private:
  static constexpr int value_quote = 3;  // The key has the first two.

  int quote_count_ = 0;
  std::string escape_;
};

Json usage_json(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens},
          {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}}},
          {"output_tokens", usage.output_tokens},
          {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
          {"total_tokens", usage.prompt_tokens + usage.output_tokens}};
}

Json part_json(const Block& block, const std::string& text) {
  if (block.kind == Block::Kind::reasoning) return {{"type", "reasoning_text"}, {"text", text}};
  return {{"type", "output_text"}, {"text", text}, {"annotations", Json::array()}};
}

class ResponsesWriter final : public ReplyWriter {
 public:
  explicit ResponsesWriter(const WriterContext& context) : ReplyWriter(context), tools_(context.body["tools"]) {
    for (const Field& included : context.body["include"].items()) {
      keep_reasoning_ = keep_reasoning_ || included.keyword() == "reasoning.encrypted_content";
    }
  }

  Json whole(const Reply& reply) override {
    const Choice& choice = reply.choices.front();
    Json response = frame(reply, choice.cut_off() ? "incomplete" : "completed");
    if (choice.cut_off()) response["incomplete_details"] = {{"reason", "max_output_tokens"}};
    for (const Block& block : choice.blocks) response["output"].push_back(finished_item(choice, block));
    const Field& body = context().body;
    for (const char* name : {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning",
                             "temperature", "text", "tool_choice", "tools", "top_p"}) {
      if (body[name]) response[name] = body[name].json();
    }
    response["usage"] = usage_json(reply.usage());
    response["timings"] = timings_json(choice.timings);
    return response;
  }

  void begin(const Reply& reply) override {
    send("created", {{"response", frame(reply, "in_progress")}});
    keep_alive(reply);
  }

  void update(const Reply& reply, const Update& update) override {
    const Choice& choice = reply.choices.front();
    for (const Change& change : update.changes) {
      const Block& block = choice.blocks[change.block];
      if (change.kind == Change::Kind::open) open(block, change.block);
      if (change.kind == Change::Kind::extend) extend(block, change);
      if (change.kind == Change::Kind::close) close(choice, change.block);
    }
  }

  void keep_alive(const Reply& reply) override { send("in_progress", {{"response", frame(reply, "in_progress")}}); }

  void end(const Reply& reply) override {
    send(reply.choices.front().cut_off() ? "incomplete" : "completed", {{"response", whole(reply)}});
  }

  // Codex compacts on the first code, gives up on the second, and tries again on any other.
  void fail(const Reply& reply, const Failure& failure) override {
    const char* code = failure.overflow       ? "context_length_exceeded"
                       : failure.status < 500 ? "invalid_prompt"
                                              : "server_error";
    Json response = frame(reply, "failed");
    response["error"] = {{"code", code}, {"message", failure.message}};
    send("failed", {{"response", std::move(response)}});
  }

  bool streams_overflow() const override { return true; }

 private:
  static Json frame(const Reply& reply, const char* status) {
    return {{"id", "resp_" + reply.id},
            {"object", "response"},
            {"created_at", reply.created},
            {"model", reply.model},
            {"status", status},
            {"error", nullptr},
            {"incomplete_details", nullptr},
            {"output", Json::array()},
            {"parallel_tool_calls", true},
            {"store", false},
            {"tool_choice", "auto"},
            {"tools", Json::array()}};
  }

  bool custom(const Block& block) const {
    return block.kind == Block::Kind::call && tools_.origin_of(block.name).custom;
  }

  std::string item_id(const Block& block) const {
    if (block.kind == Block::Kind::call) return (custom(block) ? "ctc_" : "fc_") + block.id;
    return (block.kind == Block::Kind::content ? "msg_" : "rs_") + block.id;
  }

  // The stem of the names of a block's delta and done events.
  std::string stem(const Block& block) const {
    if (block.kind == Block::Kind::call) return custom(block) ? "custom_tool_call_input" : "function_call_arguments";
    return block.kind == Block::Kind::content ? "output_text" : "reasoning_text";
  }

  Json opened_item(const Block& block) const {
    Json item{{"id", item_id(block)}, {"status", "in_progress"}};
    if (block.kind == Block::Kind::reasoning) {
      item.update({{"type", "reasoning"}, {"summary", Json::array()}, {"content", Json::array()}});
    } else if (block.kind == Block::Kind::content) {
      item.update({{"type", "message"}, {"role", "assistant"}, {"content", Json::array()}});
    } else {
      const ResponsesTools::Origin origin = tools_.origin_of(block.name);
      item.update({{"type", origin.custom ? "custom_tool_call" : "function_call"},
                   {"call_id", "call_" + block.id},
                   {"name", origin.name},
                   {origin.custom ? "input" : "arguments", ""}});
      if (!origin.group.empty()) item["namespace"] = origin.group;
    }
    return item;
  }

  Json finished_item(const Choice& choice, const Block& block) const {
    Json item = opened_item(block);
    const bool call = block.kind == Block::Kind::call;
    const bool cut_off = call ? !block.whole : choice.cut_off() && &block == &choice.blocks.back();
    item["status"] = cut_off ? "incomplete" : "completed";
    if (custom(block)) {
      item["input"] = StringArgument().add(block.text);
    } else if (call) {
      item["arguments"] = block.text;
    } else {
      Json& part = item["content"].emplace_back(part_json(block, block.text));
      if (block.kind == Block::Kind::content && context().request.top_token_count >= 0) {
        part["logprobs"] = log_probabilities_json(choice, 0, context().tokenizer);
      }
    }
    if (block.kind == Block::Kind::reasoning && keep_reasoning_) {
      item["encrypted_content"] = std::string(kept_reasoning_prefix) + block.text;
    }
    return item;
  }

  void open(const Block& block, int index) {
    custom_input_ = {};
    send("output_item.added", {{"output_index", index}, {"item", opened_item(block)}});
    if (block.kind != Block::Kind::call)
      send_about(block, index, "content_part.added", {{"part", part_json(block, "")}});
  }

  void extend(const Block& block, const Change& change) {
    const std::string text = custom(block) ? custom_input_.add(change.text) : change.text;
    if (!text.empty()) send_about(block, change.block, stem(block) + ".delta", {{"delta", text}});
  }

  void close(const Choice& choice, int index) {
    const Block& block = choice.blocks[index];
    const Json item = finished_item(choice, block);
    if (block.kind != Block::Kind::call) {
      send_about(block, index, stem(block) + ".done", {{"text", block.text}});
      send_about(block, index, "content_part.done", {{"part", item["content"][0]}});
    } else if (block.whole) {
      const char* key = custom(block) ? "input" : "arguments";
      send_about(block, index, stem(block) + ".done", {{"name", item["name"]}, {key, item[key]}});
    } else {
      return;  // Agents run whatever call is declared done.
    }
    send("output_item.done", {{"output_index", index}, {"item", item}});
  }

  void send_about(const Block& block, int index, const std::string& type, Json data) {
    data["item_id"] = item_id(block);
    data["output_index"] = index;
    if (block.kind != Block::Kind::call) data["content_index"] = 0;
    if (type.starts_with("output_text")) data["logprobs"] = Json::array();
    send(type, std::move(data));
  }

  void send(const std::string& type, Json data) {
    data["type"] = "response." + type;
    data["sequence_number"] = sequence_number_++;
    emit_named(data);
  }

  ResponsesTools tools_;
  bool keep_reasoning_ = false;
  StringArgument custom_input_;
  int sequence_number_ = 0;
};

}  // namespace

const Protocol responses_protocol{read_responses_request, make_writer<ResponsesWriter>};

}  // namespace pergola::server
