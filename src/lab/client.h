#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/numeric.h"
#include "server/json/field.h"

namespace pergola::lab {

using server::Field;
using server::Json;
using server::to_text;

// On a steady clock.
double now_seconds();

// How far a reply had come when a piece of it arrived.
struct Arrival {
  double time = 0;
  double tokens = 0;
  int rounds = 0;  // 0 unless the server counts them.
  int drafted_tokens = 0;
};

struct ToolCall {
  std::string name;
  std::string arguments;

  bool operator==(const ToolCall&) const = default;
};

// A token of a chat's reply, with its log-probability and those of the likeliest tokens in its place.
struct ReplyToken {
  Token id = 0;
  double log_probability = 0;
  std::vector<double> likeliest;
};

// A streamed reply. Times are the client's; counts are the server's.
struct Answer {
  std::string content;
  std::string reasoning;
  std::vector<ToolCall> calls;
  std::string finish_reason;
  bool stopped_for_loop = false;
  std::vector<ReplyToken> tokens;  // If the request asks for logprobs.

  int prompt_tokens = 0;  // The cached ones included.
  std::optional<int> cached_tokens;
  int output_tokens = 0;
  int drafted_tokens = 0;
  int accepted_tokens = 0;
  std::optional<double> engine_seconds;  // The server's own account of the time to the first token.

  double sent = 0;
  double first_token = 0;
  std::vector<Arrival> arrivals;  // With rising token counts.
};

// Talks to an OpenAI-compatible server. Any number of threads may use one. A refusal is an Error that quotes the
// server, and a server that is not there a NetworkError.
class Client {
 public:
  // `url` is the server's address as a user would type it, with or without /v1.
  Client(std::string_view url, std::string api_key);

  // Without any password that it holds.
  std::string address() const;
  const std::string& model() const { return model_; }
  void set_model(std::string name) { model_ = std::move(name); }

  // A null body makes it a GET.
  Json call(std::string_view path, const Json& body) const;
  // Null where the server refuses, as it does for a route that it lacks.
  Json try_call(std::string_view path, const Json& body) const;

  // A chat if the body has messages, and otherwise a completion. `on_piece` is called as each piece of the stream
  // arrives: it may wait, to read slowly, or throw, to hang up.
  Answer generate(Json body, const std::function<void()>& on_piece = {}) const;
  std::vector<Answer> generate_at_once(const std::vector<Json>& bodies) const;

  // These two use llama-server's routes, and give nothing where those are missing.
  std::optional<std::vector<Token>> tokenize(const std::string& text) const;
  std::optional<int> count_chat_tokens(const Json& messages) const;

 private:
  std::string url_;
  std::string api_key_;
  std::string model_;
};

struct Sampling {
  double temperature = 0;
  int top_k = 20;
  double top_p = 0.95;
  uint64_t seed = 0;
};

// A request's fields. Every common sampler is given, since servers' defaults differ.
Json request_fields(const Sampling& sampling, int max_tokens);

Json message(std::string_view role, std::string_view content);
// In the spelling that Pergola, llama-server, vLLM and TabbyAPI all read.
void set_thinking(Json& body, bool thinking);

}  // namespace pergola::lab
