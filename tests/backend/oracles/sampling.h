#pragma once

#include <span>
#include <vector>

#include "backend/sampling.h"

// Sampling by its definition, with a sort, in double precision. `logits` has one for each token; `groups` are a step's
// vocabulary_groups.
namespace pergola::testing {

struct Candidate {
  Token token = 0;
  double logit = 0;
};

// What the cuts leave, best first, with logits after adjustments and temperature.
std::vector<Candidate> survivors(std::span<const float> logits, const Draw& draw, std::span<const int32_t> groups = {});

Pick expected_pick(std::span<const float> logits, const Draw& draw, std::span<const int32_t> groups = {});

}  // namespace pergola::testing
