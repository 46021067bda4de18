#include "engine/support/test_engine.h"

#include <fmt/format.h>

#include <array>
#include <thread>

#include "support/paths.h"

namespace pergola::testing {
namespace {

class Collector final : public Sink {
 public:
  Collector(Script script, std::function<void(const PromptProgress&)> on_progress)
      : script_(std::move(script)), on_progress_(std::move(on_progress)) {}

  std::future<Reply> future() { return promise_.get_future(); }

  void on_progress(const PromptProgress& progress) override {
    reply_.progress.push_back(progress);
    if (on_progress_) on_progress_(progress);
  }

  Verdict on_token(const OutputToken& token) override {
    reply_.tokens.push_back(token.token);
    Verdict verdict = script_ ? script_(reply_, token) : Verdict();
    if (verdict.action == Verdict::Action::replace) {
      reply_.tokens.pop_back();
      return verdict;
    }
    reply_.log_probabilities.push_back(token.log_probability);
    if (token.top.size() >= 2) reply_.margins.push_back(token.top[0].score - token.top[1].score);
    return verdict;
  }

  void on_finish(const Outcome& outcome) override {
    reply_.reason = outcome.reason;
    reply_.error = outcome.error;
    reply_.timings = outcome.timings;
    promise_.set_value(std::move(reply_));
  }

 private:
  Script script_;
  std::function<void(const PromptProgress&)> on_progress_;
  Reply reply_;
  std::promise<Reply> promise_;
};

ModelFiles open_files(const std::string& location, bool sees) {
  ModelFiles files = open_model_files(location);
  if (sees) files.tower = files.trunk->find_tower();
  files.picture_tokens = 1024;
  return files;
}

}  // namespace

std::string tiny_model() { return source_path("models/tiny"); }

EngineOptions small_options(DeviceKind kind, Speculation speculation) {
  return {.devices = {{.kind = kind}},
          .context = 2048,
          .slot_count = 8,
          .prefill_rows = 256,
          .kv_format = KvFormat(),
          .speculation = speculation,
          .backend = {.thread_count = 1}};
}

EngineOptions sharded_options(DeviceKind kind, Speculation speculation) {
  EngineOptions options = small_options(kind, speculation);
  options.devices.push_back({.kind = kind});
  options.split_mode = SplitMode::tensor;
  options.layer_shares = {1, 1};
  return options;
}

TestEngine::TestEngine(const EngineOptions& options, const std::string& location, bool sees)
    : files_(open_files(location, sees)),
      assets_(files_.trunk->read_text_assets()),
      tokenizer_(assets_.vocabulary),
      engine_(files_, make_plan(files_, probe_devices(options), options), options, tokenizer_.size()) {}

Request TestEngine::request(const std::string& prompt, int max_tokens) const {
  return request(tokenizer_.encode(prompt), max_tokens);
}

Request TestEngine::request(std::vector<Token> prompt, int max_tokens) const {
  Request result{.prompt = std::move(prompt),
                 .max_tokens = max_tokens,
                 .stop_tokens = assets_.stop_tokens,
                 .token_text = [this](Token token) { return tokenizer_.piece(token); }};
  for (int index = 0; index < std::ssize(result.prompt); ++index) {
    if (result.prompt[index] == tokenizer_.marker("<|im_start|>")) result.boundaries.push_back({index});
  }
  return result;
}

Pending TestEngine::start(Request request, Script script, std::function<void(const PromptProgress&)> on_progress) {
  const auto collector = std::make_shared<Collector>(std::move(script), std::move(on_progress));
  std::future<Reply> reply = collector->future();
  return {engine_.submit(std::move(request), collector), std::move(reply)};
}

EngineStatus TestEngine::settled_status() {
  for (int attempt = 0; attempt < 5000 && engine_.status().cache.pages_in_use > 0; ++attempt) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return engine_.status();
}

std::string turn(const std::string& role, const std::string& text) {
  return "<|im_start|>" + role + "\n" + text + "<|im_end|>\n";
}

std::string question(const std::string& text) {
  return turn("user", text) + "<|im_start|>assistant\n<think>\n\n</think>\n\n";
}

std::string python_source(int functions, uint64_t seed) {
  static constexpr std::array words = {"name", "value",  "path", "data", "item", "line",
                                       "key",  "result", "size", "text", "file", "index"};
  uint64_t count = 0;
  const auto word = [&] { return words[random_bits(seed, count++) % words.size()]; };
  std::string source;
  for (int index = 0; index < functions; ++index) {
    const std::array names = {word(), word(), word(), word(), word()};
    source += fmt::format(
        "def get_{0}(self, {1}):\n    if {1} is None:\n        raise ValueError({2})\n    {3} = self.{4}({1})\n    "
        "return {3}\n\n",
        names[0], names[1], names[2], names[3], names[4]);
  }
  return source;
}

}  // namespace pergola::testing
