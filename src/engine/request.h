#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/sampling.h"
#include "core/image.h"
#include "core/numeric.h"

namespace pergola {

struct SamplerSettings {
  float temperature = 0;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;

  // These two count generated tokens only.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  // Windows count back through the output and the prompt; -1 is all of them.
  float repetition_penalty = 1;
  int repetition_window = 64;

  float dry_multiplier = 0;
  float dry_base = 1.75F;
  int dry_allowed_length = 2;
  int dry_window = -1;
  std::vector<std::string> dry_breakers = {"\n", ":", "\"", "*"};  // No repeat spans a token that contains one.

  float xtc_probability = 0;
  float xtc_threshold = 0.1F;

  std::vector<std::pair<Token, float>> logit_bias;  // Minus infinity bans a token.
  std::vector<std::string> banned_strings;          // ASCII letters match in either case.
};

// Limits the output to a language. The engine feeds it every output token, forced ones too, and walks draft trees
// with it, so that it is not in step with the sink.
class TokenConstraint {
 public:
  virtual ~TokenConstraint() = default;
  // Fills a Draw's mask for the next token, or returns false if any token may come.
  virtual bool fill_mask(std::span<uint32_t> mask) = 0;
  // Returns false, and stays as it is, if the token may not come.
  virtual bool accept(Token token) = 0;
  // Takes back the last `count` accepted tokens, at most 32.
  virtual void roll_back(int count) = 0;
};

// Where a message starts in the prompt. The cache may resume there. The last is the start of the reply's own turn.
struct Boundary {
  int position = 0;
  // Later prompts are likely to branch here: the end of the system turn, or the first assistant turn after the last
  // user message. Its snapshot is always taken, and kept fresh.
  bool anchor = false;
};

// A picture's tokens in the prompt: rows * columns of them from `position` on.
struct PromptPicture {
  int position = 0;
  int rows = 0;
  int columns = 0;
  uint64_t content_hash = 0;
  // Gives it, a cell to each token. Called on any thread, and not at all if the engine has its tokens or embeddings.
  std::function<std::shared_ptr<const Image>()> pixels;
};

// For benchmarks: every round drafts like this, whatever it gains. The output does not change.
struct FixedDrafts {
  int mtp_depth = 0;  // Steps of the MTP layer.
  // 0 verifies the chain that those give. Otherwise the tree has so many rows, the root included: the likeliest drafts,
  // then arbitrary ones.
  int rows = 0;
};

struct Request {
  std::vector<Token> prompt;
  std::vector<Boundary> boundaries;  // In rising order.
  std::vector<PromptPicture> pictures;
  SamplerSettings sampler;

  int max_tokens = -1;  // -1, or more than the context holds, means until it is full. 0 only reads the prompt.
  std::vector<Token> stop_tokens;
  bool ignore_eos = false;  // Bans the stop tokens.
  bool cache_prompt = true;
  int top_token_count = -1;  // From 0 up, asks for log-probabilities.

  std::shared_ptr<TokenConstraint> constraint;
  std::vector<Token> forced_tokens;  // The output starts with these.
  // A token's bytes, for DRY's breakers and banned strings.
  std::function<std::string_view(Token)> token_text;

  std::optional<FixedDrafts> fixed_drafts;
};

struct OutputToken {
  Token token = 0;
  bool is_stop = false;  // One of the request's stop tokens: the last, unless the sink replaces it.
  bool forced = false;
  float log_probability = 0;  // These two if asked for, and the token is not forced.
  std::span<const ScoredToken> top;
};

// A sink's answer to one token. A thinking budget or a loop guard is `proceed` with forced tokens; an end of turn in
// the middle of thinking is `replace`.
struct Verdict {
  enum class Action : uint8_t {
    proceed,
    stop,
    replace,  // Drops this token, which then counts for nothing, in favour of `forced`.
  };
  Action action = Action::proceed;
  std::vector<Token> forced;  // Come next, whatever the model would say. The sink gets them like any others.
  // How many of the last tokens, this one included, may be the start of a stop string; with `stop`, how many are. The
  // kept state then ends before them. 0 is always safe.
  int held = 0;
};

struct PromptProgress {
  int total = 0;
  int cached = 0;
  int processed = 0;  // The cached ones included.
  double seconds = 0;
};

struct Timings {
  int cached_tokens = 0;  // cache_n
  int prompt_tokens = 0;  // prompt_n: those computed.
  int output_tokens = 0;  // predicted_n: all that the sink kept, a stop token too.
  int drafted_tokens = 0;
  int accepted_tokens = 0;
  int rounds = 0;  // Steps after the one that gave the first token.
  double queue_seconds = 0;
  double prompt_seconds = 0;  // From leaving the queue to the first token.
  double output_seconds = 0;  // From the first token to the last.
};

enum class FinishReason : uint8_t { stop_token, sink, length, cancelled, failed };

struct Outcome {
  FinishReason reason = FinishReason::failed;
  std::string error;  // If it failed.
  std::string field;  // If that was the request's own fault, where it lay.
  Timings timings;
};

// Gets one request's results, on the engine's thread. Every stream waits while a call lasts. An exception from it, or
// from the constraint, fails this request alone.
class Sink {
 public:
  virtual ~Sink() = default;
  // When the request leaves the queue, and after each chunk of its prompt.
  virtual void on_progress(const PromptProgress& /*progress*/) {}
  // The device is idle during this call: decide here, and leave formatting and waking other threads to `on_flush`.
  virtual Verdict on_token(const OutputToken& token) = 0;
  // After one or more tokens, once the device is busy again. Not between the last token and `on_finish`.
  virtual void on_flush(const Timings& /*timings*/) {}
  // Exactly once, and last.
  virtual void on_finish(const Outcome& outcome) = 0;
};

}  // namespace pergola
