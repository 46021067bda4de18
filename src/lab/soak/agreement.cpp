#include "lab/soak/agreement.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace pergola::lab {
namespace {

std::string text_of(const Answer& answer) {
  std::string text = answer.reasoning + answer.content;
  for (const ToolCall& call : answer.calls) text += call.name + call.arguments;
  return fmt::format("{:?} ({})", text, answer.finish_reason);
}

bool same_text(const Answer& first, const Answer& second) {
  return first.content == second.content && first.reasoning == second.reasoning && first.calls == second.calls &&
         first.finish_reason == second.finish_reason && first.output_tokens == second.output_tokens;
}

// A token that the server forces has no scores.
bool is_scored(const ReplyToken& token) { return token.likeliest.size() >= 2; }

double drift_between(const ReplyToken& first, const ReplyToken& second) {
  if (!is_scored(first) || !is_scored(second)) return 0;
  return std::max({std::abs(first.log_probability - second.log_probability),
                   std::abs(first.likeliest[0] - second.likeliest[0]),
                   std::abs(first.likeliest[1] - second.likeliest[1])});
}

// Under a schema, the pick may not be one of the likeliest two, and its rival is then unknown.
bool may_be_tied(const ReplyToken& token, double tolerance) {
  return is_scored(token) && token.log_probability - token.likeliest[1] <= tolerance;
}

}  // namespace

Agreement check_agreement(const Answer& answer, const Answer& reference, double tolerance) {
  if (answer.prompt_tokens != reference.prompt_tokens) {
    return {fmt::format("its prompt has {} tokens, not {}", answer.prompt_tokens, reference.prompt_tokens)};
  }
  const auto [ours, theirs] =
      std::ranges::mismatch(answer.tokens, reference.tokens, {}, &ReplyToken::id, &ReplyToken::id);
  const auto common = static_cast<size_t>(ours - answer.tokens.begin());
  Agreement agreement;
  // Where they part, both still follow the same tokens.
  for (size_t index = 0; index <= common && index < std::min(answer.tokens.size(), reference.tokens.size()); ++index) {
    agreement.drift = std::max(agreement.drift, drift_between(answer.tokens[index], reference.tokens[index]));
    if (agreement.drift <= tolerance) continue;
    agreement.fault = fmt::format("token {} is off by {:.3f} in log-probability: {} for {}", index, agreement.drift,
                                  text_of(answer), text_of(reference));
    return agreement;
  }
  if (same_text(answer, reference)) return agreement;

  const auto tied = [tolerance](const ReplyToken& token) { return may_be_tied(token, tolerance); };
  agreement.parted = answer.tokens.empty() ? std::ranges::any_of(reference.tokens, tied)
                                           : (ours != answer.tokens.end() && tied(*ours)) ||
                                                 (theirs != reference.tokens.end() && tied(*theirs));
  if (!agreement.parted) agreement.fault = fmt::format("it is {}, not {}", text_of(answer), text_of(reference));
  return agreement;
}

}  // namespace pergola::lab
