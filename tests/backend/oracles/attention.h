#pragma once

#include <array>
#include <span>
#include <vector>

#include "backend/layout.h"

namespace pergola::testing {

// An attention layer's arithmetic in double precision, from one row's products on.
struct AttentionOracle {
  using Position = std::array<int32_t, 3>;

  // A token as the cache gives it back.
  struct Cached {
    std::vector<double> key, value;
  };

  Cached cache(std::span<const double> key, std::span<const double> value, const Position& position) const;
  std::vector<double> attend(std::span<const double> query, const Position& position,
                             std::span<const Cached* const> visible) const;

  AttentionConfig config;
  KvFormat format;
  std::vector<float> query_norm, key_norm;  // Empty without a norm.
  std::vector<float> frequencies;
  double gain = 1;
  double epsilon = 0;
};

}  // namespace pergola::testing
