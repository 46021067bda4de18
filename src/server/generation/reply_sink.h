#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"
#include "server/generation/reply.h"
#include "text/loop_guard.h"
#include "text/reply_parser.h"

namespace pergola::server {

// Reads one choice's tokens on the engine's thread, where stops and budgets must be decided, and leaves the results for
// another thread to collect. It never waits for that thread.
class ReplySink final : public Sink {
 public:
  struct Settings {
    std::vector<std::string> stop_strings;
    std::optional<int> thinking_budget;
    std::string budget_message;
    int loop_window = 0;
  };

  struct News {
    std::optional<PromptProgress> progress;
    std::vector<ReplyEvent> events;
    std::vector<SampledToken> tokens;
    Timings timings;
    int reasoning_tokens = 0;
    std::optional<Ending> ending;
    std::string stop_string;
    std::string failure;       // If not empty, the choice is over, with no ending.
    std::string faulty_field;  // If the failure is the request's own.
  };

  ReplySink(const Tokenizer& tokenizer, const ReplyFormat& format, const Settings& settings,
            std::function<void()> wake);

  // What the output must start with; call it before submitting.
  std::vector<Token> opening_tokens();
  // All since the last call.
  std::optional<News> collect();

  void on_progress(const PromptProgress& progress) override;
  Verdict on_token(const OutputToken& output) override;
  void on_flush(const Timings& timings) override;
  void on_finish(const Outcome& outcome) override;

 private:
  bool budget_spent() const;
  std::vector<Token> close_thinking(std::string_view message);
  Ending ending_of(FinishReason reason) const;
  void publish(const std::function<void(News&)>& amend);

  const Tokenizer& tokenizer_;
  const Settings settings_;
  ReplyParser parser_;
  LoopGuard loop_guard_;
  bool thinking_closed_ = false;
  bool looped_ = false;
  std::string last_bytes_;
  std::vector<ReplyEvent> events_;
  std::vector<SampledToken> tokens_;

  std::function<void()> wake_;
  std::mutex mutex_;
  std::optional<News> news_;
};

}  // namespace pergola::server
