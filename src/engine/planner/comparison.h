#pragma once

#include <string>

#include "engine/plan.h"

// Weighs two plans for one model against each other.
namespace pergola {

// The predicted time of an agent's typical turn, which sets prefill against decoding.
double turn_seconds(const Plan& plan);

struct Comparison {
  bool prefers_second = false;
  std::string note;  // Both estimates, and the reason.
};

Comparison compare_splits(const Plan& by_layers, const Plan& by_tensors);
Comparison compare_offloads(const Plan& on_cpu, const Plan& streaming);
Comparison compare_expert_homes(const Plan& on_cpu, const Plan& cached);

}  // namespace pergola
