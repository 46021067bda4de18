#pragma once

#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "text/tokenizer.h"

namespace pergola::testing {

struct Reply {
  std::vector<Token> tokens;
  std::vector<float> log_probabilities;
  std::vector<float> margins;  // Between the two likeliest tokens, if they were asked for.
  std::vector<PromptProgress> progress;
  FinishReason reason = FinishReason::failed;
  std::string error;
  Timings timings;
};

// Decides on a token, given the reply up to and including it.
using Script = std::function<Verdict(const Reply&, const OutputToken&)>;

struct Pending {
  RequestId id = 0;
  std::future<Reply> reply;
};

// The repository's small model.
std::string tiny_model();
// A context of 2,048, with plain keys and values and one thread.
EngineOptions small_options(DeviceKind kind, Speculation speculation = Speculation::automatic);
// The same with -sm tensor, on two devices of the kind.
EngineOptions sharded_options(DeviceKind kind, Speculation speculation = Speculation::automatic);

// An engine with its tokenizer, for requests written as text.
class TestEngine {
 public:
  explicit TestEngine(const EngineOptions& options, const std::string& location = tiny_model(), bool sees = false);

  Engine& engine() { return engine_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  std::string text(const Reply& reply) const { return tokenizer_.decode(reply.tokens, false); }

  // Greedy. Each <|im_start|> is a boundary.
  Request request(const std::string& prompt, int max_tokens = 200) const;
  Request request(std::vector<Token> prompt, int max_tokens = 200) const;

  Pending start(Request request, Script script = {}, std::function<void(const PromptProgress&)> on_progress = {});
  Reply run(Request request, Script script = {}) { return start(std::move(request), std::move(script)).reply.get(); }
  // Waits until the last requests' pages are back in the cache.
  EngineStatus settled_status();

 private:
  ModelFiles files_;
  TextAssets assets_;
  Tokenizer tokenizer_;
  Engine engine_;
};

std::string turn(const std::string& role, const std::string& text);
// A user's turn, and the start of an answer without thinking.
std::string question(const std::string& text);
// Python source, different for each seed, of about 45 tokens a function.
std::string python_source(int functions, uint64_t seed);

}  // namespace pergola::testing
