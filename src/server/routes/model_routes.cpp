#include <fmt/format.h>

#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "core/strings.h"
#include "server/generation/reply.h"
#include "server/routes/routes.h"

namespace pergola::server {
namespace {

const char* name_of(ModelHost::State state) {
  return std::array{"unloaded", "loading", "loaded", "sleeping"}[static_cast<size_t>(state)];
}

// One object with the fields that clients of OpenAI, Anthropic, llama-server, vLLM and TabbyAPI each look for.
Json entry_json(const ModelHost::Entry& entry) {
  static const int64_t created = Reply::unix_time();
  Json json{{"id", entry.name},
            {"object", "model"},
            {"type", "model"},
            {"created", created},
            {"display_name", entry.name},
            {"owned_by", "pergola"},
            {"status", {{"value", name_of(entry.state)}}}};
  if (!entry.card) return json;
  const ModelCard& card = *entry.card;
  size_t weight_bytes = 0;
  for (const StagePlan& stage : card.plan.stages) weight_bytes += stage.weight_bytes;
  json["max_model_len"] = json["context_length"] = card.plan.context;
  json["meta"] = {{"n_ctx", card.plan.context},
                  {"n_ctx_train", card.config.max_context},
                  {"n_vocab", card.config.vocabulary_size},
                  {"n_embd", card.config.hidden_size},
                  {"size", weight_bytes},
                  {"weights", card.description}};
  json["architecture"] = {{"input_modalities", card.vision ? Json::array({"text", "image"}) : Json::array({"text"})},
                          {"output_modalities", Json::array({"text"})}};
  json["parameters"] = {{"max_seq_len", card.plan.context},
                        {"cache_size", card.plan.context},
                        {"cache_mode", to_string(card.plan.kv_format)},
                        {"max_batch_size", card.plan.slot_count},
                        {"chunk_size", card.plan.prefill_rows},
                        {"use_vision", card.vision}};
  return json;
}

void list_models(const Call& call) {
  Json data = Json::array();
  for (const ModelHost::Entry& entry : call.models.list()) data.push_back(entry_json(entry));
  call.send_json({{"object", "list"}, {"data", data}, {"has_more", false}});
}

// As everywhere, a name that is not listed means the latest model.
void show_model(const Call& call) {
  const std::vector<ModelHost::Entry> entries = call.models.list();
  const std::string path = lower_case(call.exchange.request().path);
  auto found =
      std::ranges::find_if(entries, [&](const auto& entry) { return path.ends_with("/" + lower_case(entry.name)); });
  if (found == entries.end())
    found = std::ranges::find_if(entries, [](const auto& entry) { return entry.card != nullptr; });
  if (found == entries.end()) throw http::Refusal(503, "no model is loaded");
  call.send_json(entry_json(*found));
}

void load_model(const Call& call) {
  const Json json = call.read_json();
  call.models.load(Field(json)["model"].text(), {}, call.patience());
  call.send_json({{"success", true}});
}

void unload_model(const Call& call) {
  const Json json = call.read_json();
  call.models.unload(Field(json)["model"].text_or(""), call.patience());
  call.send_json({{"success", true}});
}

KvFormat read_cache_mode(const Field& mode) {
  const std::string text = mode.keyword();
  try {
    return parse_kv_format(text == "fp16" ? "f16" : text.substr(text.starts_with('q') ? 1 : 0));
  } catch (const Error& error) {
    mode.refuse(error.what());
  }
}

void load_for_tabby(const Call& call) {
  const Json json = call.read_json();
  const Field body(json);
  const Field context = body.first_of({"max_seq_len", "cache_size"});
  std::function<void(EngineOptions&)> adjust;
  if (context || body.first_of({"cache_mode", "max_batch_size", "chunk_size"})) {
    adjust = [&](EngineOptions& options) {
      context.read_integer(options.context, 1);
      body["max_batch_size"].read_integer(options.slot_count, 1, max_slots);
      body["chunk_size"].read_integer(options.prefill_rows, 1);
      if (body["cache_mode"]) options.kv_format = read_cache_mode(body["cache_mode"]);
    };
  }
  call.models.load(body.first_of({"model_name", "name"}).text(), adjust, call.patience());
  call.exchange.begin_stream();
  call.exchange.write(R"(data: {"model_type":"model","module":1,"modules":1,"status":"finished"})"
                      "\n\n");
}

// Says each model's state, and then each change of it, until the client leaves.
void watch_models(const Call& call) {
  call.exchange.begin_stream();
  std::map<std::string, const char*> told;
  while (true) {
    for (const ModelHost::Entry& entry : call.models.list()) {
      const char* state = name_of(entry.state);
      if (std::exchange(told[entry.name], state) == state) continue;
      const Json event{{"model", entry.name}, {"event", "status_change"}, {"data", {{"status", state}}}};
      call.exchange.write(fmt::format("data: {}\n\n", to_text(event)));
    }
    call.exchange.wait(std::chrono::milliseconds(250));
  }
}

}  // namespace

std::vector<Route> model_routes() {
  return {
      {"GET", "/models", list_models},
      {"GET", "/model/list", list_models},
      {"GET", "/models/sse", watch_models},
      {"GET", "/models/*", show_model},
      {"GET", "/model", show_model},
      {"POST", "/models/load", load_model, Clearance::admin},
      {"POST", "/models/unload", unload_model, Clearance::admin},
      {"POST", "/model/load", load_for_tabby, Clearance::admin},
      {"POST", "/model/unload", unload_model, Clearance::admin},
  };
}

}  // namespace pergola::server
