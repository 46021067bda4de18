#include "server/protocols/reply_fields.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/tokenizer.h"

namespace pergola::server {
namespace {

Json scored_token_json(Token token, float log_probability, const Tokenizer& tokenizer) {
  const std::string_view piece = tokenizer.piece(token);
  return {{"id", token},
          {"token", piece},
          {"logprob", std::max(log_probability, -9999.0F)},  // JSON has no infinity.
          {"bytes", std::vector<uint8_t>(piece.begin(), piece.end())}};
}

Json usage_json(const Usage& usage) {
  return {{"prompt_tokens", usage.prompt_tokens},
          {"completion_tokens", usage.output_tokens},
          {"total_tokens", usage.prompt_tokens + usage.output_tokens},
          {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}},
          {"completion_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}}};
}

// Clients know three reasons only; the detail goes where TabbyAPI puts it.
void add_ending(Json& fields, const Choice& choice) {
  fields["finish_reason"] = choice.cut_off() ? "length" : choice.ending == Ending::tool_calls ? "tool_calls" : "stop";
  if (choice.ending == Ending::loop) fields["eos_reason"] = "loop_detected";
  if (choice.ending == Ending::stop_string) fields["stop_str"] = choice.stop_string;
}

}  // namespace

void ReplyWriter::fail(const Reply& /*reply*/, const Failure& failure) { emit(failure.openai_json()); }

void ReplyWriter::emit(const Json& data) { events_.append("data: ").append(to_text(data)).append("\n\n"); }

void ReplyWriter::emit_named(const Json& data) {
  events_.append("event: ").append(data.at("type").get_ref<const std::string&>()).append("\n");
  emit(data);
}

Json timings_json(const Timings& timings) {
  const double prompt_rate = prompt_tokens_per_second(timings);
  const double output_rate = output_tokens_per_second(timings);
  return {{"cache_n", timings.cached_tokens},
          {"prompt_n", timings.prompt_tokens},
          {"prompt_ms", 1000 * timings.prompt_seconds},
          {"prompt_per_token_ms", prompt_rate > 0 ? 1000 / prompt_rate : 0},
          {"prompt_per_second", prompt_rate},
          {"predicted_n", timings.output_tokens},
          {"predicted_ms", 1000 * timings.output_seconds},
          {"predicted_per_token_ms", output_rate > 0 ? 1000 / output_rate : 0},
          {"predicted_per_second", output_rate},
          {"draft_n", timings.drafted_tokens},
          {"draft_n_accepted", timings.accepted_tokens},
          {"rounds", timings.rounds},
          {"queue_ms", 1000 * timings.queue_seconds}};
}

Json progress_json(const PromptProgress& progress) {
  return {{"total", progress.total},
          {"cache", progress.cached},
          {"processed", progress.processed},
          {"time_ms", 1000 * progress.seconds}};
}

Json log_probabilities_json(const Choice& choice, size_t first, const Tokenizer& tokenizer) {
  Json entries = Json::array();
  for (const SampledToken& sampled : std::span(choice.tokens).subspan(first)) {
    Json& entry = entries.emplace_back(scored_token_json(sampled.token, sampled.log_probability, tokenizer));
    Json& top = entry["top_logprobs"] = Json::array();
    for (const ScoredToken& rival : sampled.top) {
      if (rival.token >= 0) top.push_back(scored_token_json(rival.token, rival.score, tokenizer));
    }
  }
  return entries;
}

ChoicesWriter::ChoicesWriter(const WriterContext& context, Names names)
    : ReplyWriter(context),
      names_(std::move(names)),
      include_usage_(context.body["stream_options"]["include_usage"].boolean_or(false)),
      timings_per_token_(context.body["timings_per_token"].boolean_or(false)),
      return_progress_(context.body["return_progress"].boolean_or(false)) {}

Json ChoicesWriter::whole(const Reply& reply) {
  Json body = frame(reply, names_.whole_object);
  for (const Choice& choice : reply.choices) {
    Json fields{{"index", body["choices"].size()}};
    fields.update(whole_choice(choice));
    fields["logprobs"] = context().request.top_token_count >= 0 ? log_probabilities(choice, 0) : Json();
    add_ending(fields, choice);
    body["choices"].push_back(std::move(fields));
  }
  body["usage"] = usage_json(reply.usage());
  body["timings"] = timings_json(reply.choices.front().timings);
  return body;
}

void ChoicesWriter::update(const Reply& reply, const Update& update) {
  const Choice& choice = reply.choices[update.choice];
  if (update.progress && return_progress_) {
    Json progress = chunk(reply, update.choice, empty_piece());
    progress["prompt_progress"] = progress_json(*update.progress);
    emit(progress);
  }

  std::vector<Json> pieces;
  for (const Change& change : update.changes) {
    if (Json fields = piece(choice, change); !fields.is_null()) pieces.push_back(std::move(fields));
  }
  if (context().request.top_token_count >= 0 && update.first_token < choice.tokens.size()) {
    if (pieces.empty()) pieces.push_back(empty_piece());
    pieces.back()["logprobs"] = log_probabilities(choice, update.first_token);
  }
  if (update.ended) add_ending(pieces.emplace_back(empty_piece()), choice);

  for (Json& fields : pieces) {
    const bool last = &fields == &pieces.back();
    Json data = chunk(reply, update.choice, std::move(fields));
    if (last && (update.ended || timings_per_token_)) data["timings"] = timings_json(choice.timings);
    emit(data);
  }
}

void ChoicesWriter::keep_alive(const Reply& reply) {
  const auto running = std::ranges::find_if(reply.choices, [](const Choice& choice) { return !choice.ending; });
  emit_piece(reply, static_cast<int>(running - reply.choices.begin()), empty_piece());
}

void ChoicesWriter::end(const Reply& reply) {
  if (include_usage_) {
    Json data = frame(reply, names_.chunk_object);
    data["usage"] = usage_json(reply.usage());
    data["timings"] = timings_json(reply.choices.front().timings);
    emit(data);
  }
  emit_done();
}

void ChoicesWriter::emit_piece(const Reply& reply, int choice, Json fields) {
  emit(chunk(reply, choice, std::move(fields)));
}

Json ChoicesWriter::frame(const Reply& reply, const std::string& object) const {
  return {{"id", names_.id_prefix + reply.id},
          {"object", object},
          {"created", reply.created},
          {"model", reply.model},
          {"choices", Json::array()}};
}

Json ChoicesWriter::chunk(const Reply& reply, int choice, Json fields) const {
  fields["index"] = choice;
  fields.emplace("finish_reason", nullptr);
  Json data = frame(reply, names_.chunk_object);
  data["choices"].push_back(std::move(fields));
  return data;
}

}  // namespace pergola::server
