#include "server/generation/reply_sink.h"

#include <spdlog/spdlog.h>

#include "text/tokenizer.h"
#include "text/utf8.h"

namespace pergola::server {
namespace {

constexpr int longest_character = 4;

template <typename Item>
void move_to_end(std::vector<Item>& from, std::vector<Item>& to) {
  to.insert(to.end(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
  from.clear();
}

}  // namespace

ReplySink::ReplySink(const Tokenizer& tokenizer, const ReplyFormat& format, const Settings& settings,
                     std::function<void()> wake)
    : tokenizer_(tokenizer),
      settings_(settings),
      parser_(tokenizer, format, settings.stop_strings),
      loop_guard_(settings.loop_window),
      wake_(std::move(wake)) {}

std::vector<Token> ReplySink::opening_tokens() {
  return budget_spent() ? close_thinking(settings_.budget_message) : std::vector<Token>();
}

std::optional<ReplySink::News> ReplySink::collect() {
  const std::lock_guard lock(mutex_);
  return std::exchange(news_, std::nullopt);
}

void ReplySink::on_progress(const PromptProgress& progress) {
  publish([&](News& news) {
    news.progress = progress;
    news.timings.cached_tokens = progress.cached;
  });
}

Verdict ReplySink::on_token(const OutputToken& output) {
  if (output.is_stop) {
    if (parser_.may_end() || thinking_closed_) return {};
    return {Verdict::Action::replace, close_thinking({})};
  }
  tokens_.push_back({output.token, output.log_probability, {output.top.begin(), output.top.end()}});
  const bool goes_on = parser_.push(output.token, events_);
  Verdict plain{.action = goes_on ? Verdict::Action::proceed : Verdict::Action::stop,
                .held = parser_.held_token_count()};
  if (!goes_on || output.forced) return plain;

  if (settings_.thinking_budget) {
    last_bytes_ += tokenizer_.piece(output.token);
    last_bytes_.erase(0, last_bytes_.size() - unfinished_character_bytes(last_bytes_));
    if (budget_spent()) return {Verdict::Action::proceed, close_thinking(settings_.budget_message)};
  }
  if (!loop_guard_.push(output.token, parser_.thinking())) return plain;
  if (parser_.thinking() && !thinking_closed_) {
    spdlog::warn("thinking fell into a loop, and was closed");
    return {Verdict::Action::proceed, close_thinking({})};
  }
  looped_ = true;
  return {Verdict::Action::stop};
}

void ReplySink::on_flush(const Timings& timings) {
  publish([&](News& news) { news.timings = timings; });
}

void ReplySink::on_finish(const Outcome& outcome) {
  const bool failed = outcome.reason == FinishReason::failed || outcome.reason == FinishReason::cancelled;
  parser_.finish(failed || looped_ || outcome.reason == FinishReason::length, events_);
  publish([&](News& news) {
    news.timings = outcome.timings;
    news.stop_string = parser_.matched_stop().value_or("");
    if (failed) {
      news.failure = outcome.error.empty() ? "the request was cancelled" : outcome.error;
      news.faulty_field = outcome.field;
    } else {
      news.ending = ending_of(outcome.reason);
    }
  });
}

// A character that spans tokens may finish first.
bool ReplySink::budget_spent() const {
  if (!settings_.thinking_budget || thinking_closed_ || !parser_.thinking()) return false;
  const int excess = parser_.reasoning_token_count() - *settings_.thinking_budget;
  return excess >= (last_bytes_.empty() ? 0 : longest_character);
}

std::vector<Token> ReplySink::close_thinking(std::string_view message) {
  thinking_closed_ = true;
  return parser_.closing_tokens(message);
}

Ending ReplySink::ending_of(FinishReason reason) const {
  if (looped_) return Ending::loop;
  if (parser_.inside_call()) return Ending::length;
  if (reason == FinishReason::length && !parser_.matched_stop()) return Ending::length;
  if (parser_.finished_call_count() > 0) return Ending::tool_calls;
  return parser_.matched_stop() ? Ending::stop_string : Ending::end_of_turn;
}

void ReplySink::publish(const std::function<void(News&)>& amend) {
  std::unique_lock lock(mutex_);
  const bool awake = news_.has_value();  // Its reader has been woken and has yet to collect.
  News& news = awake ? *news_ : news_.emplace();
  move_to_end(events_, news.events);
  move_to_end(tokens_, news.tokens);
  news.reasoning_tokens = parser_.reasoning_token_count();
  amend(news);
  lock.unlock();
  if (!awake) wake_();
}

}  // namespace pergola::server
