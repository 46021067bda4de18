#include "backend/oracles/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "backend/oracles/values.h"

namespace pergola::testing {
namespace {

constexpr unsigned run_length = 32;
using Run32 = std::array<double, run_length>;

constexpr std::array<Run32, run_length> sylvester = [] {
  std::array<Run32, run_length> signs = {};
  for (unsigned row = 0; row < run_length; ++row) {
    for (unsigned column = 0; column < run_length; ++column) {
      signs[row][column] = std::popcount(row & column) % 2 == 0 ? 1 : -1;
    }
  }
  return signs;
}();

Run32 rotated(std::span<const double> values) {
  Run32 result = {};
  for (unsigned row = 0; row < run_length; ++row) {
    const double value = values[row] / std::sqrt(run_length);
    for (unsigned column = 0; column < run_length; ++column) result[column] += value * sylvester[row][column];
  }
  return result;
}

void quantize(std::span<double> values, int bits) {
  if (bits == 16) return;
  const double levels = 1 << bits;
  for (size_t first = 0; first < values.size(); first += run_length) {
    Run32 run = rotated(values.subspan(first));
    const double scale = std::abs(std::ranges::max(run, {}, [](double value) { return std::abs(value); })) + 1e-10;
    for (double& value : run) {
      const double code = std::clamp(std::floor((value / scale + 1) * levels / 2), 0.0, levels - 1);
      value = scale * ((2 * code + 1) / levels - 1);
    }
    std::ranges::copy(rotated(run), &values[first]);
  }
}

std::vector<double> normed_and_turned(const AttentionOracle& layer, std::span<const double> head,
                                      std::span<const float> norm, const AttentionOracle::Position& position) {
  std::vector<double> result =
      norm.empty() ? std::vector(head.begin(), head.end()) : normalized(head, norm, layer.epsilon);
  const RotaryConfig& rotary = layer.config.rotary;
  for (int pair = 0; pair < rotary.dimensions / 2; ++pair) {
    // Models are trained on angles in single precision.
    const double angle = static_cast<float>(position[pair % 3]) * layer.frequencies[pair];
    double& first = result[rotary.adjacent_pairs ? 2 * pair : pair];
    double& second = result[rotary.adjacent_pairs ? 2 * pair + 1 : pair + rotary.dimensions / 2];
    const double turned = first * std::cos(angle) - second * std::sin(angle);
    second = layer.gain * (second * std::cos(angle) + first * std::sin(angle));
    first = layer.gain * turned;
  }
  return result;
}

}  // namespace

AttentionOracle::Cached AttentionOracle::cache(std::span<const double> key, std::span<const double> value,
                                               const Position& position) const {
  Cached cached = {.value = {value.begin(), value.end()}};
  for (size_t first = 0; first < key.size(); first += config.head_size) {
    const auto head = normed_and_turned(*this, key.subspan(first, config.head_size), key_norm, position);
    cached.key.insert(cached.key.end(), head.begin(), head.end());
  }
  quantize(cached.key, format.key_bits);
  quantize(cached.value, format.value_bits);
  return cached;
}

std::vector<double> AttentionOracle::attend(std::span<const double> query, const Position& position,
                                            std::span<const Cached* const> visible) const {
  const size_t size = config.head_size;
  std::vector<double> output(config.head_count * size);
  for (int head = 0; head < config.head_count; ++head) {
    const std::span<const double> products = query.subspan(head * size * (config.gated ? 2 : 1));
    const auto turned = normed_and_turned(*this, products.first(size), query_norm, position);
    const size_t offset = head / (config.head_count / config.kv_head_count) * size;
    const std::span<double> sums = std::span(output).subspan(head * size, size);
    double total = 0;
    for (const Cached* token : visible) {
      const double score = std::transform_reduce(turned.begin(), turned.end(), &token->key[offset], 0.0);
      const double weight = std::exp(score / std::sqrt(size));
      total += weight;
      for (size_t i = 0; i < size; ++i) sums[i] += weight * token->value[offset + i];
    }
    for (size_t i = 0; i < size; ++i) sums[i] /= total * (config.gated ? 1 + std::exp(-products[size + i]) : 1);
  }
  return output;
}

}  // namespace pergola::testing
