#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "server/failure.h"
#include "server/routes/routes.h"

namespace pergola::server {
namespace {

// 0.95F widened to a double would print as 0.949999988079071.
double tidy(float value) { return std::round(value * 1e6) / 1e6; }

void health(const Call& call) {
  const std::string failure = call.models.device_failure();
  const bool failed = !failure.empty();
  if (!failed && !call.models.loading()) return call.send_json({{"status", "ok"}});
  Json body = Failure(http::Refusal(503, failed ? failure : "the model is loading")).openai_json();
  body["status"] = failed ? "unhealthy" : "loading";
  call.send_json(body, 503);
}

void properties(const Call& call) {
  Json body{{"build_info", "pergola " PERGOLA_VERSION}, {"is_sleeping", !call.models.status()}};
  if (!call.settings.models_folder.empty()) body["role"] = "router";
  const std::shared_ptr<const ModelCard> card = call.models.card();
  if (!card && call.models.loading()) throw http::Refusal(503, "the model is loading");
  if (!card) return call.send_json(body);

  const SamplerSettings& sampler = card->sampler;
  const Plan& plan = card->plan;
  const Json parameters{{"temperature", tidy(sampler.temperature)},
                        {"top_k", sampler.top_k},
                        {"top_p", tidy(sampler.top_p)},
                        {"min_p", tidy(sampler.min_p)},
                        {"presence_penalty", tidy(sampler.presence_penalty)},
                        {"frequency_penalty", tidy(sampler.frequency_penalty)},
                        {"repeat_penalty", tidy(sampler.repetition_penalty)},
                        {"repeat_last_n", sampler.repetition_window},
                        {"n_predict", call.settings.model.defaults.max_tokens.value_or(-1)}};
  Json stages = Json::array();
  for (const StagePlan& stage : plan.stages) {
    stages.push_back({{"device", stage.device.name},
                      {"layers", stage.layer_count},
                      {"bytes", stage.total_bytes()},
                      {"bytes_per_second", stage.device.bytes_per_second}});
  }
  body.update({{"default_generation_settings", {{"n_ctx", plan.context}, {"params", parameters}}},
               {"total_slots", plan.slot_count},
               {"model_alias", card->name},
               {"model_path", card->location},
               {"modalities", {{"vision", card->vision}, {"audio", false}}},
               {"chat_template", card->chat_template},
               {"chat_template_caps",
                {{"supports_tools", card->capabilities.tools},
                 {"supports_tool_calls", card->capabilities.tools},
                 {"supports_parallel_tool_calls", card->capabilities.tools},
                 {"supports_system_role", true},
                 {"supports_thinking", card->capabilities.thinking},
                 {"supports_reasoning_effort", card->capabilities.effort}}},
               {"plan",
                {{"weights", card->description},
                 {"kv", to_string(plan.kv_format)},
                 {"mtp", plan.mtp},
                 {"lookup", plan.lookup},
                 {"prefill_rows", plan.prefill_rows},
                 {"decode_bytes", plan.decode_bytes},
                 {"stages", stages}}}});
  call.send_json(body);
}

void slots(const Call& call) {
  const EngineStatus status = call.models.status().value_or(EngineStatus());
  const std::shared_ptr<const ModelCard> card = call.models.card();
  Json list = Json::array();
  bool idle = false;
  for (const SlotStatus& slot : status.slots) {
    idle = idle || slot.request == 0;
    list.push_back({{"id", list.size()},
                    {"id_task", slot.request == 0 ? -1 : static_cast<int64_t>(slot.request)},
                    {"n_ctx", card->plan.context},
                    {"is_processing", slot.request != 0},
                    {"speculative", card->plan.mtp || card->plan.lookup},
                    {"n_prompt_tokens", slot.prompt_tokens},
                    {"n_prompt_tokens_cache", slot.cached_tokens},
                    {"n_prompt_tokens_processed", slot.processed_tokens},
                    {"params", Json::object()},
                    {"next_token", {{"has_next_token", slot.request != 0}, {"n_decoded", slot.output_tokens}}}});
  }
  const std::string_view strict = call.exchange.request().parameter("fail_on_no_slot");
  if (!idle && !strict.empty() && strict != "0") throw http::Refusal(503, "no slot is free");
  call.send_json(list);
}

// Those that llama-server also has keep its names, so that dashboards carry over.
void metrics(const Call& call) {
  const EngineStatus status = call.models.status().value_or(EngineStatus());
  std::string text;
  const auto add = [&](std::string_view name, std::string_view help, auto value) {
    text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n{0} {3}\n", name, help,
                        name.ends_with("_total") ? "counter" : "gauge", value);
  };
  const auto rate = [](uint64_t tokens, double seconds) {
    return seconds > 0 ? static_cast<double>(tokens) / seconds : 0;
  };
  add("llamacpp:prompt_tokens_total", "Prompt tokens computed.", status.prompt_tokens);
  add("llamacpp:prompt_seconds_total", "Time spent on prompts.", status.prompt_seconds);
  add("llamacpp:tokens_predicted_total", "Tokens generated.", status.output_tokens);
  add("llamacpp:tokens_predicted_seconds_total", "Time spent generating.", status.output_seconds);
  add("llamacpp:n_decode_total", "Decoding steps.", status.decode_steps);
  add("llamacpp:spec_decode_num_draft_tokens_total", "Tokens drafted.", status.drafted_tokens);
  add("llamacpp:spec_decode_num_accepted_tokens_total", "Drafted tokens accepted.", status.accepted_tokens);
  add("llamacpp:requests_processing", "Requests running.", status.running);
  add("llamacpp:requests_deferred", "Requests queued.", status.queued);
  add("llamacpp:prompt_tokens_seconds", "Mean prompt speed.", rate(status.prompt_tokens, status.prompt_seconds));
  add("llamacpp:predicted_tokens_seconds", "Mean generation speed.", rate(status.output_tokens, status.output_seconds));
  add("pergola:requests_total", "Requests finished.", status.finished_requests);
  add("pergola:cached_tokens_total", "Prompt tokens found in the cache.", status.cached_tokens);
  add("pergola:pictures_encoded_total", "Pictures run through the vision tower.", status.encoded_pictures);
  add("pergola:suspensions_total", "Times that a running request had to wait for cache pages.", status.suspensions);
  add("pergola:pages_in_use", "Cache pages held by running requests.", status.cache.pages_in_use);
  add("pergola:pages_cached", "Cache pages that hold earlier prompts.", status.cache.pages_cached);
  add("pergola:pages_free", "Cache pages that hold nothing.", status.cache.pages_free);
  add("pergola:snapshots", "Recurrent states in the prefix cache.", status.cache.snapshots);
  add("pergola:cache_host_bytes", "Host memory that the prefix cache uses.", status.cache.host_bytes);
  add("pergola:cache_disk_bytes", "Disk space that the prefix cache uses.", status.cache.disk_bytes);
  call.exchange.send(200, "text/plain; version=0.0.4", text);
}

}  // namespace

std::vector<Route> status_routes() {
  return {
      {"GET", "/health", health, Clearance::anyone},
      {"GET", "/props", properties},
      {"GET", "/slots", slots},
      {"GET", "/metrics", metrics},
  };
}

}  // namespace pergola::server
