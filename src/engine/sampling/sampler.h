#pragma once

#include <span>
#include <vector>

#include "backend/sampling.h"
#include "engine/request.h"

namespace pergola {

inline constexpr int max_biased_tokens = max_adjustments / 2;

// Turns one request's settings and history into Draws. A Draw is a function of the tokens before it and of nothing
// else, so a draft tree is walked by pushing and popping its tokens.
class Sampler {
 public:
  // `request` must outlive this. Negative tokens of the prompt are not text.
  Sampler(const Request& request, std::span<const Token> prompt);

  void push(Token token);
  // Also lifts the bans that followed the token.
  void pop();
  // Forbids `token` as the next one.
  void ban(Token token);

  // For the next token. Its adjustments lie in `storage`.
  Draw draw(std::vector<Adjustment>& storage) const;

 private:
  struct Count {
    Token token = 0;
    int generated = 0;
    int recent = 0;  // In the repetition window.
  };
  struct Ban {
    int position = 0;
    Token token = 0;
  };

  int size() const { return static_cast<int>(history_.size()); }
  void count(Token token, int generated, int recent);
  void count_last(int sign);
  bool breaks_repeats(Token token) const;
  void add_repeat_penalties(std::vector<Adjustment>& adjustments) const;

  const Request& request_;
  const SamplerSettings& settings_;
  bool counts_generated_;
  int window_;  // 0 without a repetition penalty.
  std::vector<Token> history_;
  std::vector<Count> counts_;       // By token.
  std::vector<Adjustment> biases_;  // By token.
  std::vector<Ban> bans_;           // By position.
};

}  // namespace pergola
