#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/numeric.h"

namespace pergola {

// The groups of 128 tokens that drafts are scored over: always as many, and those that the prompts and outputs use
// most, so that it follows their language. At first they are the lowest ids, which BPE gives to the commonest tokens.
class DraftVocabulary {
 public:
  DraftVocabulary(int vocabulary_size, int group_count);

  // Empty if the vocabulary is too small to be worth cutting.
  std::span<const int32_t> groups() const { return groups_; }
  void note(std::span<const Token> tokens);

 private:
  std::vector<int32_t> groups_;
  std::vector<float> weights_;  // By group, with older uses counting less.
  std::vector<bool> included_;
  int uses_since_fading_ = 0;
};

}  // namespace pergola
