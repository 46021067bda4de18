#pragma once

#include <optional>
#include <span>
#include <vector>

#include "convert/blocks.h"
#include "engine/options.h"
#include "formats/checkpoint.h"

// Rates are in half bits per weight.
namespace pergola::convert {

inline constexpr int unquantized_rate = 32;

// The rates outside the average.
struct FixedRates {
  int head = 12;
  int mtp = 8;
  int vision = 12;
};

// A rate for each group, with a mean of at most `bits`, that keeps the sum of their costs low. A cost is what its group
// adds to the KL at any one rate: each further bit leaves a quarter of it.
std::vector<int> choose_rates(std::span<const Group> groups, std::span<const double> costs, double bits);

double mean_bits(std::span<const Group> groups, std::span<const int> rates);

// The greatest mean rate up to 8 bits with which the planner puts the model and `context` tokens on `cards`.
double fitting_bits(const Checkpoint& source, const FixedRates& fixed, const std::vector<DeviceChoice>& cards,
                    int context);

}  // namespace pergola::convert
