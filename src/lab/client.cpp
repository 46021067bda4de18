#include "lab/client.h"

#include <fmt/format.h>

#include <chrono>
#include <future>
#include <nlohmann/json.hpp>

#include "core/strings.h"
#include "formats/http.h"
#include "text/utf8.h"

namespace pergola::lab {
namespace {

// A CPU may take this long over a deep prompt, and not every server keeps a stream alive meanwhile.
constexpr int silence_seconds = 3600;
constexpr size_t max_reply_bytes = size_t{256} << 20;
constexpr int max_calls = 1024;

struct Received {
  double sent = 0;
  std::string text;
  std::vector<std::pair<size_t, double>> marks;  // How long the text was at each time.
};

std::string complaint(const std::string& body) {
  const Json json = Json::parse(body, nullptr, false);
  const Json::json_pointer place("/error/message");
  const bool plain = json.is_object() && json.contains(place) && json[place].is_string();
  return to_valid_utf8(trim(plain ? json[place].get<std::string>() : body).substr(0, 300));
}

// It only notes times, and leaves parsing for later, so as to take nothing from the server while it is measured.
Received exchange(const std::string& url, const std::string& key, const Json& body, std::string_view place,
                  const std::function<void()>& on_piece = {}) {
  const std::string json = body.is_null() ? "" : to_text(body);
  Received received{.sent = now_seconds()};
  const auto take = [&](int /*status*/, std::string_view piece) {
    received.marks.emplace_back(received.text.size() + piece.size(), now_seconds());
    received.text += piece;
    if (received.text.size() > max_reply_bytes) fail("the answer from {} has no end", place);
    if (on_piece) on_piece();
  };
  HttpAnswer answer;
  try {
    answer =
        http_exchange({.url = url, .token = key, .on_body = take, .json = json, .silence_seconds = silence_seconds});
  } catch (const NetworkError& error) {
    throw NetworkError(fmt::format("{}: {}", place, error.what()));
  }
  if (answer.status / 100 != 2) fail("{} answered {}: {}", place, answer.status, complaint(answer.refusal));
  return received;
}

class StreamReader {
 public:
  explicit StreamReader(double sent) : answer_{.sent = sent} {}

  void take(const Field& chunk, double time) {
    if (chunk["error"]) fail("the server failed: {}", complaint(to_text(chunk.json())));
    const std::vector<Field> choices = chunk["choices"].items();
    const Field choice = choices.empty() ? Field() : choices.front();
    const bool has_text = take_text(choice);
    if (const Field reason = choice["finish_reason"]) answer_.finish_reason = reason.text();
    if (choice["eos_reason"].keyword() == "loop_detected") answer_.stopped_for_loop = true;
    if (answer_.first_token == 0 && (has_text || !answer_.finish_reason.empty())) answer_.first_token = time;
    take_tokens(choice);
    take_counts(chunk);

    if (has_text) pieces_.push_back({time, static_cast<double>(pieces_.size() + 1)});
    const Field timings = chunk["timings"];
    const double tokens = timings["predicted_n"] ? timings["predicted_n"].integer(0) : 0;
    if (tokens > (counted_.empty() ? 0 : counted_.back().tokens)) {
      counted_.push_back({time, tokens, timings["rounds"] ? timings["rounds"].integer(0) : 0, answer_.drafted_tokens});
    }
  }

  Answer finish() {
    if (answer_.finish_reason.empty()) fail("the stream ended before the reply did");
    if (answer_.output_tokens == 0) answer_.output_tokens = static_cast<int>(pieces_.size());
    // Where a server counts only at the end, each piece stands for an equal share of the tokens.
    for (Arrival& piece : pieces_) piece.tokens *= answer_.output_tokens / static_cast<double>(pieces_.size());
    answer_.arrivals = counted_.size() > 1 ? counted_ : pieces_;
    return answer_;
  }

 private:
  bool take_text(const Field& choice) {
    const Field delta = choice["delta"];
    const std::string content = (delta ? delta["content"] : choice["text"]).text_or("");
    const std::string reasoning = delta.first_of({"reasoning_content", "reasoning"}).text_or("");
    answer_.content += content;
    answer_.reasoning += reasoning;
    const std::vector<Field> calls = delta["tool_calls"].items();
    for (const Field& call : calls) {
      const size_t index = call["index"] ? call["index"].integer(0, max_calls) : answer_.calls.size();
      if (index >= answer_.calls.size()) answer_.calls.resize(index + 1);
      answer_.calls[index].name += call["function"]["name"].text_or("");
      answer_.calls[index].arguments += call["function"]["arguments"].text_or("");
    }
    return !content.empty() || !reasoning.empty() || !calls.empty();
  }

  void take_tokens(const Field& choice) {
    const auto score = [](const Field& entry) { return entry["logprob"].number(-1e12, 1); };
    for (const Field& entry : choice["logprobs"]["content"].items()) {
      ReplyToken& token = answer_.tokens.emplace_back(entry["id"].integer(0), score(entry));
      for (const Field& rival : entry["top_logprobs"].items()) token.likeliest.push_back(score(rival));
    }
  }

  void take_counts(const Field& chunk) {
    const Field timings = chunk["timings"];
    timings["cache_n"].read_integer(answer_.cached_tokens, -1);
    timings["predicted_n"].read_integer(answer_.output_tokens, -1);
    timings["draft_n"].read_integer(answer_.drafted_tokens, 0);
    timings["draft_n_accepted"].read_integer(answer_.accepted_tokens, 0);
    if (const Field time = timings["prompt_ms"]) answer_.engine_seconds = time.number(-1e12, 1e12) / 1000;
    const Field usage = chunk["usage"];
    usage["prompt_tokens"].read_integer(answer_.prompt_tokens, 0);
    usage["completion_tokens"].read_integer(answer_.output_tokens, 0);
    usage["prompt_tokens_details"]["cached_tokens"].read_integer(answer_.cached_tokens, 0);
  }

  Answer answer_;
  std::vector<Arrival> pieces_;
  std::vector<Arrival> counted_;
};

Answer read_stream(const Received& received) {
  StreamReader reader(received.sent);
  auto mark = received.marks.begin();
  for (const std::string_view line : split(received.text, '\n')) {
    const std::string_view data = line.starts_with("data:") ? trim(line.substr(5)) : "";
    if (data.empty() || data == "[DONE]") continue;
    while (mark->first < static_cast<size_t>(line.end() - received.text.data())) ++mark;
    const Json chunk = server::parse_object(to_valid_utf8(data), "a piece of the server's stream");
    reader.take(Field(chunk), mark->second);
  }
  return reader.finish();
}

}  // namespace

double now_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Client::Client(std::string_view url, std::string api_key) : url_(trim(url)), api_key_(std::move(api_key)) {
  if (url_.find("://") == std::string::npos) url_.insert(0, "http://");
  const size_t scheme_size = url_.find("://");
  url_.replace(0, scheme_size, lower_case(url_.substr(0, scheme_size)));
  if (!url_.starts_with("http://") && !url_.starts_with("https://")) fail("{} is not an HTTP address", address());
  for (const std::string_view tail : {"/", "/completions", "/chat", "/v1"}) {
    if (lower_case(url_).ends_with(tail)) url_.resize(url_.size() - tail.size());
  }
}

std::string Client::address() const {
  const size_t host = url_.find("://") + 3;
  const size_t at = url_.rfind('@');
  return at == std::string::npos ? url_ : url_.substr(0, host) + url_.substr(at + 1);
}

Json Client::call(std::string_view path, const Json& body) const {
  const std::string place = address().append(path);
  return server::parse_object(exchange(url_ + std::string(path), api_key_, body, place).text,
                              "the answer from " + place);
}

Json Client::try_call(std::string_view path, const Json& body) const {
  try {
    return call(path, body);
  } catch (const NetworkError&) {
    throw;
  } catch (const Error&) {
    return nullptr;
  }
}

Answer Client::generate(Json body, const std::function<void()>& on_piece) const {
  body.update({{"model", model_}, {"stream", true}, {"stream_options", {{"include_usage", true}}}});
  const std::string path = body.contains("messages") ? "/v1/chat/completions" : "/v1/completions";
  return read_stream(exchange(url_ + path, api_key_, body, "the server", on_piece));
}

std::vector<Answer> Client::generate_at_once(const std::vector<Json>& bodies) const {
  std::vector<std::future<Answer>> running;
  for (const Json& body : bodies) running.push_back(std::async(std::launch::async, [&] { return generate(body); }));
  std::vector<Answer> answers;
  for (std::future<Answer>& answer : running) answers.push_back(answer.get());
  return answers;
}

std::optional<std::vector<Token>> Client::tokenize(const std::string& text) const {
  const Json reply = try_call("/tokenize", {{"model", model_}, {"content", text}, {"prompt", text}});
  if (!reply.contains("tokens")) return std::nullopt;
  return Field(reply)["tokens"].tokens();
}

std::optional<int> Client::count_chat_tokens(const Json& messages) const {
  Json body{{"model", model_}, {"messages", messages}};
  set_thinking(body, false);
  const Json reply = try_call("/apply-template", body);
  const auto tokens = reply.contains("prompt") ? tokenize(Field(reply)["prompt"].text()) : std::nullopt;
  return tokens ? std::optional(static_cast<int>(tokens->size())) : std::nullopt;
}

Json request_fields(const Sampling& sampling, int max_tokens) {
  return {{"max_tokens", max_tokens},
          {"temperature", sampling.temperature},
          {"top_k", sampling.top_k},
          {"top_p", sampling.top_p},
          {"min_p", 0},
          {"presence_penalty", 0},
          {"repeat_penalty", 1},
          {"seed", sampling.seed}};
}

Json message(std::string_view role, std::string_view content) { return {{"role", role}, {"content", content}}; }

void set_thinking(Json& body, bool thinking) { body["chat_template_kwargs"]["enable_thinking"] = thinking; }

}  // namespace pergola::lab
