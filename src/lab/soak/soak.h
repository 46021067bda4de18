#pragma once

#include <cstdint>

#include "lab/target.h"

namespace pergola::lab {

// The least context in which no conversation overflows.
inline constexpr int least_soak_context = 2048;

struct SoakSettings {
  // It ends at whichever comes first. 0 is no limit.
  int requests = 0;
  double seconds = 0;

  int agents = 8;
  int switch_every = 250;  // Requests; 0 keeps one model loaded.
  double tolerance = 1.5;  // In log-probability. On a real model, 8-bit activations alone move one by 0.6.
  double patience_seconds = 300;
  uint64_t seed = 0;
};

// Runs agents against our own server, and prints its progress and a summary. Returns whether it found nothing wrong. A
// hang ends the process, with status 1.
bool run_soak(const Target& target, const SoakSettings& settings);

}  // namespace pergola::lab
