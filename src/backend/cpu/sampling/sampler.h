#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/sampling.h"

namespace pergola::cpu {

// Picks tokens for one thread. Each cut is a scan and a selection; nothing sorts the vocabulary.
class Sampler {
 public:
  explicit Sampler(int token_count);

  // If there are `groups`, only their logits are read.
  Pick pick(const float* logits, std::span<const int32_t> groups, const Draw& draw);

 private:
  using Candidates = std::span<ScoredToken>;

  void read(const float* logits, std::span<const int32_t> groups);
  void constrain(const Draw& draw);
  Candidates best(size_t count);
  Candidates ranked_best(size_t count);
  Candidates above(float floor);
  Candidates survivors(const Draw& draw);

  std::vector<float> logits_;
  std::vector<ScoredToken> candidates_;
};

}  // namespace pergola::cpu
