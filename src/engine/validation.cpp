#include "engine/validation.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.h"
#include "engine/sampling/sampler.h"

namespace pergola {
namespace {

void require(bool holds, const char* field, std::string_view rule) {
  if (!holds) throw RequestError(field, fmt::format("{} {}", field, rule));
}

void require_token(Token token, int token_count, const char* field) {
  if (token >= 0 && token < token_count) return;
  throw RequestError(field,
                     fmt::format("{} has the token id {}, but ids are from 0 to {}", field, token, token_count - 1));
}

void validate_sampler(const SamplerSettings& settings, int token_count) {
  constexpr float large = 1e6F;
  const auto require_range = [](float value, float least, float most, const char* field) {
    if (!(value >= least && value <= most)) require(false, field, fmt::format("must be from {} to {}", least, most));
  };
  require_range(settings.temperature, 0, large, "temperature");
  require(settings.top_k >= 0, "top_k", "must not be negative");
  require_range(settings.top_p, 0, 1, "top_p");
  require_range(settings.min_p, 0, 1, "min_p");
  require_range(settings.presence_penalty, -large, large, "presence_penalty");
  require_range(settings.frequency_penalty, -large, large, "frequency_penalty");
  require_range(settings.repetition_penalty, 1 / large, large, "repetition_penalty");
  require_range(settings.dry_multiplier, 0, large, "dry_multiplier");
  require_range(settings.dry_base, 0, large, "dry_base");
  require_range(settings.xtc_probability, 0, 1, "xtc_probability");
  require_range(settings.xtc_threshold, 0, 1, "xtc_threshold");

  if (std::ssize(settings.logit_bias) > max_biased_tokens) {
    require(false, "logit_bias", fmt::format("may name at most {} tokens", max_biased_tokens));
  }
  for (const auto& [token, bias] : settings.logit_bias) {
    require_token(token, token_count, "logit_bias");
    require(bias <= large, "logit_bias", "has a bias that is too large");
  }
  constexpr size_t longest_string = 1024;
  require(std::ranges::all_of(settings.banned_strings,
                              [](const std::string& text) { return text.size() <= longest_string; }),
          "banned_strings", "may each be at most 1024 bytes long");
  constexpr size_t most_breakers = 256;
  require(settings.dry_breakers.size() <= most_breakers, "dry_sequence_breakers", "may be at most 256");
}

}  // namespace

void validate(const Request& request, int context, int token_count) {
  const auto size = std::ssize(request.prompt);
  require(size > 0, "prompt", "is empty");
  if (size >= context) {
    require(false, "prompt", fmt::format("has {} tokens, which leaves no room in a context of {}", size, context));
  }
  for (const Token token : request.prompt) require_token(token, token_count, "prompt");
  for (const Token token : request.stop_tokens) require_token(token, token_count, "stop");
  for (const Token token : request.forced_tokens) require_token(token, token_count, "forced_tokens");
  require(std::ssize(request.stop_tokens) <= max_biased_tokens / 4, "stop", "names too many tokens");
  require(request.top_token_count <= max_top_tokens, "top_logprobs", "may be at most 20");
  require(request.sampler.banned_strings.empty() || request.token_text, "banned_strings", "need the tokens' text");
  validate_sampler(request.sampler, token_count);

  int64_t position = 0;
  for (const Boundary& boundary : request.boundaries) {
    require(boundary.position >= position && boundary.position <= size, "messages", "are out of order");
    position = boundary.position;
  }
  position = 0;
  for (const PromptPicture& picture : request.pictures) {
    const bool follows = picture.position >= position && picture.rows > 0 && picture.columns > 0;
    position = picture.position + int64_t{picture.rows} * picture.columns;
    require(follows && position <= size && picture.pixels, "messages", "have a picture that is out of place");
  }
}

}  // namespace pergola
