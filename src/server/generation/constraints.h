#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "engine/request.h"
#include "text/constraint.h"

namespace pergola::server {

class GrammarConstraint final : public TokenConstraint {
 public:
  explicit GrammarConstraint(Constraint constraint) : constraint_(std::move(constraint)) {}

  bool fill_mask(std::span<uint32_t> mask) override { return constraint_.fill_mask(mask); }
  bool accept(Token token) override { return constraint_.accept(token); }
  void roll_back(int count) override { constraint_.rewind(count); }

  const std::string& failure() const { return constraint_.failure(); }

 private:
  Constraint constraint_;
};

// Bans the stop tokens until the output has `count` tokens.
class LeastLength final : public TokenConstraint {
 public:
  LeastLength(int count, std::vector<Token> stop_tokens) : missing_(count), stop_tokens_(std::move(stop_tokens)) {}

  bool fill_mask(std::span<uint32_t> mask) override {
    if (missing_ <= 0) return false;
    std::ranges::fill(mask, ~uint32_t{0});
    for (const Token token : stop_tokens_) mask[token / 32] &= ~(uint32_t{1} << (token % 32));
    return true;
  }

  bool accept(Token /*token*/) override {
    --missing_;
    return true;
  }

  void roll_back(int count) override { missing_ += count; }

 private:
  int missing_;
  std::vector<Token> stop_tokens_;
};

}  // namespace pergola::server
