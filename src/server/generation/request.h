#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/error.h"
#include "engine/request.h"
#include "text/constraint.h"
#include "text/conversation.h"

namespace pergola::server {

// Samplers that someone chose. The request's outrank the server's, and those the model's own.
struct SamplingChoices {
  std::optional<float> temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty;
  std::optional<float> dry_multiplier, dry_base, xtc_probability, xtc_threshold;
  std::optional<int> top_k, repetition_window, dry_allowed_length, dry_window;
  std::optional<std::vector<std::string>> dry_breakers;
  std::optional<uint64_t> seed;

  void apply_to(SamplerSettings& settings) const;
};

// What a request may say, and the server's options may say for it.
struct Preferences {
  SamplingChoices sampling;
  std::optional<int> max_tokens;
  std::optional<int> thinking_budget;
  std::optional<std::string> budget_message;  // Ends thinking that has used its budget.
  std::optional<bool> separate_reasoning;
  std::optional<int> loop_window;
};

using TextOrTokens = std::variant<std::string, std::vector<Token>>;

// As the client sent it; no address is fetched.
struct Picture {
  std::string field;
  std::shared_ptr<const std::string> file;  // Null if it was only referred to.
};

struct TokenBias {
  std::string field;
  TextOrTokens target;
  float bias = 0;
};

// What every protocol's request is translated to.
struct GenerationRequest : Preferences {
  std::string model;

  Conversation conversation;
  std::vector<Picture> pictures;                       // By Part::image.
  std::optional<bool> thinking_by_default;             // The protocol's, if neither request nor server says.
  std::vector<std::vector<TextOrTokens>> raw_prompts;  // If any, these are continued, with no template.

  int choices_per_prompt = 1;
  OutputShape shape;
  std::vector<std::string> stop_strings;
  std::vector<Token> stop_tokens;
  std::vector<TokenBias> biases;
  std::vector<std::string> banned_strings;
  int min_tokens = 0;
  bool ignore_eos = false;
  bool cache_prompt = true;
  int top_token_count = -1;  // From 0 up, asks for log-probabilities.
  std::optional<FixedDrafts> fixed_drafts;
};

inline constexpr size_t max_text_bytes = size_t{16} << 20;
inline constexpr int max_choices = 128;  // Of one request, over all its prompts.

// Agents compact their history when they recognise this, so each protocol words it in its own way.
class ContextOverflow : public RequestError {
 public:
  ContextOverflow(std::string field, int prompt_token_count, int context_size);

  int prompt_tokens;
  int context;
};

}  // namespace pergola::server
