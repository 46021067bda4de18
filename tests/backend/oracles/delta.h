#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/layout.h"

namespace pergola::testing {

// A DeltaLayer's small weights, on the host.
struct DeltaWeights {
  // Heads range from forgetting within a token to remembering thousands.
  DeltaWeights(const DeltaConfig& heads, uint64_t seed);

  int channel_count() const { return (2 * config.key_head_count + config.value_head_count) * delta_head_size; }
  int output_count() const { return config.value_head_count * delta_head_size; }

  DeltaConfig config;
  std::vector<float> convolution, decay, time_bias, norm;
  float epsilon = 1e-6F;
};

// The products of in_proj_qkv, in_proj_z, in_proj_a and in_proj_b, each [row][output].
using DeltaProducts = std::array<std::vector<double>, 4>;

// One sequence's Gated DeltaNet, token by token in double precision. Copy it to branch.
class DeltaOracle {
 public:
  explicit DeltaOracle(const DeltaWeights& weights);

  // Commits one row, and returns out_proj's input for it.
  std::vector<double> advance(const DeltaProducts& products, size_t row);

  // How many times the last row magnified the relative errors of its inputs; at least 1. A query can be nearly
  // orthogonal to all that a head remembers, and the norm then blows up what little the cancellation left.
  double condition() const { return condition_; }

 private:
  std::vector<double> convolve(std::span<const double> mixed);

  const DeltaWeights* weights_;
  std::vector<double> window_;  // [channel][tap]
  std::vector<double> states_;  // [value head][value][key]
  double condition_ = 1;
};

}  // namespace pergola::testing
