#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "server/protocols/reply_fields.h"
#include "server/protocols/request_fields.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

namespace pergola::server {
namespace {

// Text, or a list of token ids with text among them.
std::vector<TextOrTokens> read_prompt(const Field& prompt) {
  if (prompt.is_text()) return {prompt.text()};
  if (!prompt.is_list()) prompt.expected("a string or a list of token ids");
  std::vector<TextOrTokens> pieces;
  for (const Json& item : prompt.json()) {
    if (item.is_string()) {
      pieces.emplace_back(item.get<std::string>());
      continue;
    }
    if (pieces.empty() || pieces.back().index() == 0) pieces.emplace_back(std::vector<Token>());
    std::get<std::vector<Token>>(pieces.back()).push_back(Field(item, "prompt").integer(0));
  }
  return pieces;
}

GenerationRequest read_completion(const Field& body) {
  GenerationRequest request = read_settings(body);
  const Field prompt = body["prompt"];
  const bool several = prompt.is_list() && !prompt.json().empty() &&
                       std::ranges::none_of(prompt.json(), [](const Json& item) { return item.is_number(); });
  if (several && prompt.json().size() > max_choices) prompt.refuse("too many prompts for one request");
  for (const Field& one : several ? prompt.items() : std::vector{prompt})
    request.raw_prompts.push_back(read_prompt(one));
  if (!body["suffix"].text_or("").empty()) body["suffix"].refuse("filling in the middle is not supported");
  if (body["echo"].boolean_or(false) && request.top_token_count >= 0) {
    body["echo"].refuse("log-probabilities of the prompt are not supported");
  }
  return request;
}

GenerationRequest read_native_completion(const Field& body) {
  GenerationRequest request = read_completion(body);
  if (request.raw_prompts.size() > 1) body["prompt"].refuse("several prompts need /v1/completions");
  if (request.choices_per_prompt > 1) body["n"].refuse("several choices need /v1/completions");
  return request;
}

class CompletionWriter final : public ChoicesWriter {
 public:
  explicit CompletionWriter(const WriterContext& context)
      : ChoicesWriter(context, {"cmpl-", "text_completion", "text_completion"}),
        echo_(context.body["echo"].boolean_or(false)) {}

  void begin(const Reply& reply) override {
    for (int i = 0; echo_ && i < std::ssize(reply.choices); ++i)
      emit_piece(reply, i, {{"text", echo(reply.choices[i])}});
  }

 private:
  std::string echo(const Choice& choice) const {
    std::string text;
    if (!echo_) return text;
    for (const TextOrTokens& piece : context().request.raw_prompts[choice.prompt]) {
      const auto* tokens = std::get_if<std::vector<Token>>(&piece);
      text += tokens != nullptr ? context().tokenizer.decode(*tokens) : std::get<std::string>(piece);
    }
    return text;
  }

  Json whole_choice(const Choice& choice) override {
    return {{"text", echo(choice) + choice.joined(Block::Kind::content)}};
  }

  Json piece(const Choice& /*choice*/, const Change& change) override {
    return change.kind == Change::Kind::extend ? Json{{"text", change.text}} : Json();
  }

  Json empty_piece() const override { return {{"text", ""}}; }

  // OpenAI's older parallel lists, and beside them the chat form, which llama-server's clients read.
  Json log_probabilities(const Choice& choice, size_t first) override {
    Json entries = log_probabilities_json(choice, first, context().tokenizer);
    Json lists;
    for (const char* name : {"tokens", "token_logprobs", "top_logprobs", "text_offset"}) lists[name] = Json::array();
    size_t& offset = character_counts_[&choice];
    for (const Json& entry : entries) {
      lists["tokens"].push_back(entry["token"]);
      lists["token_logprobs"].push_back(entry["logprob"]);
      lists["text_offset"].push_back(offset);
      offset +=
          std::ranges::count_if(entry["bytes"], [](const Json& byte) { return (byte.get<int>() & 0xC0) != 0x80; });
      Json& top = lists["top_logprobs"].emplace_back(Json::object());
      for (const Json& rival : entry["top_logprobs"]) {
        top.emplace(to_valid_utf8(rival["token"].get<std::string>()), Json(rival["logprob"]));
      }
    }
    lists["content"] = std::move(entries);
    return lists;
  }

  bool echo_;
  std::map<const Choice*, size_t> character_counts_;
};

class NativeWriter final : public ReplyWriter {
 public:
  explicit NativeWriter(const WriterContext& context)
      : ReplyWriter(context),
        return_tokens_(context.body["return_tokens"].boolean_or(false)),
        return_progress_(context.body["return_progress"].boolean_or(false)),
        timings_per_token_(context.body["timings_per_token"].boolean_or(false)) {}

  Json whole(const Reply& reply) override {
    const Choice& choice = reply.choices.front();
    return concluded(piece(choice, choice.joined(Block::Kind::content), 0, return_tokens_), reply);
  }

  void begin(const Reply& /*reply*/) override {}

  void update(const Reply& reply, const Update& update) override {
    const Choice& choice = reply.choices.front();
    const bool progress = update.progress && return_progress_;
    if (!progress && update.changes.empty() && update.first_token == choice.tokens.size()) return;
    std::string text;
    for (const Change& change : update.changes) text += change.text;
    Json data = piece(choice, text, update.first_token, true);
    if (progress) data["prompt_progress"] = progress_json(*update.progress);
    if (timings_per_token_) data["timings"] = timings_json(choice.timings);
    emit(data);
  }

  void keep_alive(const Reply& reply) override { emit(empty_piece(reply)); }
  void end(const Reply& reply) override { emit(concluded(empty_piece(reply), reply)); }

 private:
  Json piece(const Choice& choice, const std::string& text, size_t first, bool with_tokens) const {
    Json data{{"index", 0}, {"content", text}, {"tokens", Json::array()}, {"stop", false}};
    for (size_t i = first; with_tokens && i < choice.tokens.size(); ++i)
      data["tokens"].push_back(choice.tokens[i].token);
    if (context().request.top_token_count >= 0) {
      data["completion_probabilities"] = log_probabilities_json(choice, first, context().tokenizer);
    }
    return data;
  }

  Json empty_piece(const Reply& reply) const {
    return piece(reply.choices.front(), "", reply.choices.front().tokens.size(), false);
  }

  static Json concluded(Json data, const Reply& reply) {
    const Choice& choice = reply.choices.front();
    data.update({{"stop", true},
                 {"model", reply.model},
                 {"stop_type", choice.cut_off()                       ? "limit"
                               : choice.ending == Ending::stop_string ? "word"
                                                                      : "eos"},
                 {"stopping_word", choice.stop_string},
                 {"tokens_evaluated", reply.prompt_sizes.front()},
                 {"tokens_predicted", choice.timings.output_tokens},
                 {"tokens_cached", choice.timings.cached_tokens},
                 {"truncated", false},
                 {"timings", timings_json(choice.timings)}});
    return data;
  }

  bool return_tokens_;
  bool return_progress_;
  bool timings_per_token_;
};

}  // namespace

const Protocol completions_protocol{read_completion, make_writer<CompletionWriter>};
const Protocol native_completion_protocol{read_native_completion, make_writer<NativeWriter>};

}  // namespace pergola::server
