#pragma once

#include <string>

#include "lab/client.h"

namespace pergola::lab {

// Rounding differs between a cached and a cold run, so their greedy answers may part where two tokens are level.
struct Agreement {
  std::string fault;    // Empty if the answer is right.
  bool parted = false;  // At a near-tie.
  double drift = 0;     // The greatest difference of log-probabilities, up to there.
};

// The reference has the two likeliest tokens' log-probabilities, and `answer` may have. A confident model writes the
// same text from a damaged state, so these must agree too, within `tolerance`.
Agreement check_agreement(const Answer& answer, const Answer& reference, double tolerance);

}  // namespace pergola::lab
