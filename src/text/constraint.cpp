#include "text/constraint.h"

#include <algorithm>
#include <optional>

#include "core/error.h"
#include "text/grammar.h"
#include "text/time_allowance.h"
#include "text/tokenizer.h"

namespace pergola {
namespace {

constexpr double burst_seconds = 3;
constexpr double seconds_per_call = 0.002;

void allow(std::span<uint32_t> mask, Token token) { mask[token / 32] |= 1U << (token % 32); }

}  // namespace

class Constraint::Implementation {
 public:
  Implementation(std::shared_ptr<const Grammar> grammar, const ReplyFormat& format)
      : grammar_(std::move(grammar)),
        think_open_(format.think_open),
        think_close_(format.think_close),
        padded_(format.padded) {
    Place start;
    if (format.thinking == ThinkingStart::inside) start.phase = Phase::thinking;
    if (format.thinking == ThinkingStart::optional) start.phase = Phase::undecided;
    places_.push_back(start);
    if (!grammar_->compiled) return;
    guarded([&] {
      matcher_.emplace(*grammar_->compiled);
      // A prefill that breaks the grammar is left as an introduction to the answer.
      return format.answer_prefix.empty() || matcher_->AcceptString(format.answer_prefix);
    });
  }

  std::unique_ptr<Implementation> fork() const {
    auto copy = std::make_unique<Implementation>(*this);
    if (matcher_) copy->matcher_ = matcher_->Fork();
    return copy;
  }

  bool accept(Token token) {
    const Place place = places_.back();
    const auto newlines = std::ranges::find(grammar_->padding, token) - grammar_->padding.begin() + 1;
    Place next;
    if (place.phase == Phase::thinking) {
      next = token == think_close_ ? Place{.padding_left = padded_ ? 2 : 0} : place;
    } else if (place.phase == Phase::undecided && token == think_open_) {
      next.phase = Phase::thinking;
    } else if (newlines <= std::min<ptrdiff_t>(place.padding_left, std::ssize(grammar_->padding))) {
      next.padding_left = place.padding_left - static_cast<int>(newlines);
    } else if (matcher_) {
      next.matched = match(token);
      if (!next.matched && failure_.empty() && !(is_stop(token) && at_dead_end())) return false;
    } else if (token == grammar_->banned) {
      return false;
    }
    places_.push_back(next);
    return true;
  }

  void rewind(int count) {
    int matched = 0;
    for (; count > 0 && places_.size() > 1; --count) {
      matched += places_.back().matched ? 1 : 0;
      places_.pop_back();
    }
    if (matcher_ && matched > 0) matcher_->Rollback(matched);
  }

  const std::string& failure() const { return failure_; }
  int mask_words() const { return divide_up(grammar_->logit_count, 32); }

  bool fill_mask(std::span<uint32_t> mask) {
    const Place place = places_.back();
    if (place.phase == Phase::thinking || (matcher_ && matcher_->IsTerminated())) return false;
    const int words = mask_words();
    if (std::ssize(mask) < words) fail("a mask needs {} words", words);
    if (!grammar_->compiled) {
      std::ranges::fill(mask, ~0U);
      mask[grammar_->banned / 32] ^= 1U << (grammar_->banned % 32);
      return true;
    }
    // A grammar may lead where nothing can follow. Then, as after a failure, the reply can only end.
    if (!guarded([&] { return fill_allowed(*matcher_, mask.first(words)); })) {
      std::ranges::fill(mask, 0);
      for (const Token token : grammar_->stop_tokens) allow(mask, token);
    }
    if (place.phase == Phase::undecided) allow(mask, think_open_);
    for (int index = 0; index < std::min<ptrdiff_t>(place.padding_left, std::ssize(grammar_->padding)); ++index) {
      allow(mask, grammar_->padding[index]);
    }
    return true;
  }

 private:
  enum class Phase : uint8_t { undecided, thinking, answer };

  // The state after a token, beside the matcher's own.
  struct Place {
    Phase phase = Phase::answer;
    int padding_left = 0;  // The newlines that may still follow the end of thinking.
    bool matched = false;  // The matcher took this token.
  };

  // Other replies share this thread, so a grammar that is too slow, or that breaks the matcher, ends only its own.
  template <typename Work>
  bool guarded(const Work& work) {
    if (!failure_.empty()) return false;
    try {
      return allowance_->spend(work);
    } catch (const std::exception& error) {
      failure_ = "the output's grammar cannot be enforced: " + grammar_fault(error);
      matcher_.reset();
      return false;
    }
  }

  bool is_stop(Token token) const {
    return std::ranges::find(grammar_->stop_tokens, token) != grammar_->stop_tokens.end();
  }

  // XGrammar would print a warning for each token that has no text, and drafts may well be such.
  bool match(Token token) {
    const bool has_text = !grammar_->tokenizer->piece(token).empty() && !grammar_->tokenizer->is_special(token);
    return (has_text || is_stop(token)) && !matcher_->IsTerminated() &&
           guarded([&] { return matcher_->AcceptToken(token); });
  }

  bool at_dead_end() {
    std::vector<uint32_t> mask(mask_words());
    return !matcher_->IsTerminated() && !guarded([&] { return fill_allowed(*matcher_, mask); });
  }

  std::shared_ptr<const Grammar> grammar_;
  Token think_open_;
  Token think_close_;
  bool padded_;
  std::optional<xgrammar::GrammarMatcher> matcher_;
  std::vector<Place> places_;
  std::shared_ptr<TimeAllowance> allowance_ = std::make_shared<TimeAllowance>(burst_seconds, seconds_per_call);
  std::string failure_;
};

Constraint::Constraint(std::shared_ptr<const Grammar> grammar, const ReplyFormat& format)
    : implementation_(std::make_unique<Implementation>(std::move(grammar), format)) {}
Constraint::Constraint(const Constraint& other) : implementation_(other.implementation_->fork()) {}
Constraint::Constraint(Constraint&&) noexcept = default;
Constraint& Constraint::operator=(Constraint&&) noexcept = default;
Constraint::~Constraint() = default;

bool Constraint::accept(Token token) { return implementation_->accept(token); }
void Constraint::rewind(int count) { implementation_->rewind(count); }
const std::string& Constraint::failure() const { return implementation_->failure(); }
int Constraint::mask_words() const { return implementation_->mask_words(); }
bool Constraint::fill_mask(std::span<uint32_t> mask) { return implementation_->fill_mask(mask); }

}  // namespace pergola
