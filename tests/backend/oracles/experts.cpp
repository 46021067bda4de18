#include "backend/oracles/experts.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace pergola::testing {
namespace {

std::vector<double> falling(std::span<const double> values) {
  std::vector<double> sorted(values.begin(), values.end());
  std::ranges::sort(sorted, std::greater());
  return sorted;
}

}  // namespace

RandomExperts::RandomExperts(const ModelConfig& config, ExpertFormats formats, uint64_t seed) : config_(config) {
  const auto make = [&](WeightFormat format, int outputs, int inputs) -> const Matrix& {
    return owned_.emplace_back(random_matrix(format, outputs, inputs, random_bits(seed, owned_.size())));
  };
  const int hidden = config.hidden_size;
  matrices_.router = make({}, config.experts.count, hidden);
  matrices_.shared_gate = make({}, 1, hidden);
  for (int expert = 0; expert <= config.experts.count; ++expert) {
    const bool shared = expert == config.experts.count;
    const int width = shared ? config.experts.shared_width : config.experts.width;
    matrices_.gates.push_back(make(shared ? formats.shared : formats.routed_in, width, hidden));
    matrices_.ups.push_back(make(shared ? formats.shared : formats.routed_in, width, hidden));
    matrices_.downs.push_back(make(shared ? formats.shared : formats.routed_out, hidden, width));
  }
}

std::vector<float> RandomExperts::decisive_rows(int count, std::span<const float> weight, uint64_t seed) const {
  constexpr double least_margin = 0.02;
  std::vector<float> rows;
  for (uint64_t attempt = 0; rows.size() < count * weight.size(); ++attempt) {
    const std::vector<float> row = random_values(weight.size(), random_bits(seed, attempt));
    const auto logits = falling(multiplied(matrices_.router, normalized(widen(row), weight, config_.norm_epsilon)));
    const double margin = logits[config_.experts.chosen - 1] - logits[config_.experts.chosen];
    if (margin > least_margin) rows.insert(rows.end(), row.begin(), row.end());
  }
  return rows;
}

std::vector<double> RandomExperts::mixture(std::span<const double> rows) const {
  const size_t hidden = config_.hidden_size;
  const size_t count = config_.experts.count;
  const std::vector<double> routing = multiplied(matrices_.router, rows);
  const std::vector<double> shared_gates = multiplied(matrices_.shared_gate, rows);
  const auto weight_of = [&](size_t row, size_t expert) {
    if (expert == count) return 1 / (1 + std::exp(-shared_gates[row]));
    const std::vector<double> logits = falling(std::span(routing).subspan(row * count, count));
    const double logit = routing[row * count + expert];
    if (logit < logits[config_.experts.chosen - 1]) return 0.0;
    double total = 0;
    for (int rank = 0; rank < config_.experts.chosen; ++rank) total += std::exp(logits[rank] - logit);
    return 1 / total;
  };

  std::vector<double> sums(rows.size());
  for (size_t expert = 0; expert <= count; ++expert) {
    std::vector<size_t> visitors;
    std::vector<double> inputs;
    for (size_t row = 0; row < shared_gates.size(); ++row) {
      if (weight_of(row, expert) == 0) continue;
      visitors.push_back(row);
      inputs.insert(inputs.end(), &rows[row * hidden], &rows[row * hidden] + hidden);
    }
    if (visitors.empty()) continue;
    const auto outputs = fed_forward(matrices_.gates[expert], matrices_.ups[expert], matrices_.downs[expert], inputs);
    for (size_t visitor = 0; visitor < visitors.size(); ++visitor) {
      const size_t row = visitors[visitor];
      const double weight = weight_of(row, expert);
      for (size_t index = 0; index < hidden; ++index)
        sums[row * hidden + index] += weight * outputs[visitor * hidden + index];
    }
  }
  return sums;
}

}  // namespace pergola::testing
