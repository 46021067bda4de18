#include "backend/oracles/delta.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/oracles/values.h"

namespace pergola::testing {
namespace {

constexpr size_t width = delta_head_size;
using Head = std::array<double, width>;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double dot(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Head with_length(std::span<const double> values, double length) {
  const double scale = length / std::sqrt(dot(values, values) + 1e-6);
  Head scaled;
  std::ranges::transform(values, scaled.begin(), [&](double value) { return value * scale; });
  return scaled;
}

}  // namespace

DeltaWeights::DeltaWeights(const DeltaConfig& heads, uint64_t seed)
    : config(heads),
      convolution(random_values(static_cast<size_t>(channel_count()) * convolution_taps, seed, 0.5F)),
      time_bias(random_values(heads.value_head_count, seed + 1)),
      norm(random_values(width, seed + 2, 0.2F, 1)) {
  constexpr std::array rates = {-0.001F, -20.0F, -0.05F, -1.0F};
  for (int head = 0; head < heads.value_head_count; ++head) decay.push_back(rates.at(head % rates.size()));
}

DeltaOracle::DeltaOracle(const DeltaWeights& weights)
    : weights_(&weights), window_(weights.convolution.size()), states_(weights.output_count() * width) {}

std::vector<double> DeltaOracle::convolve(std::span<const double> mixed) {
  std::vector<double> outputs;
  for (size_t channel = 0; channel < mixed.size(); ++channel) {
    const auto window = std::span(window_).subspan(channel * convolution_taps, convolution_taps);
    std::shift_left(window.begin(), window.end(), 1);
    window.back() = mixed[channel];
    const double sum =
        std::inner_product(window.begin(), window.end(), &weights_->convolution[channel * convolution_taps], 0.0);
    outputs.push_back(sum * sigmoid(sum));
  }
  return outputs;
}

std::vector<double> DeltaOracle::advance(const DeltaProducts& products, size_t row) {
  const auto& [mixed, gates, a, b] = products;
  const DeltaConfig& config = weights_->config;
  const size_t channel_count = weights_->channel_count();
  const std::vector<double> convolved = convolve(std::span(mixed).subspan(row * channel_count, channel_count));
  const auto group = [&](int index) { return std::span(convolved).subspan(index * width, width); };

  std::vector<double> outputs;
  double exposure = 0;  // The outputs' square sum, had each query met the state as a random one does.
  for (int head = 0; head < config.value_head_count; ++head) {
    const size_t cell = row * config.value_head_count + head;
    const Head query = with_length(group(config.key_head(head)), 1 / std::sqrt(width));
    const Head key = with_length(group(config.key_head_count + config.key_head(head)), 1);
    const auto value = group(2 * config.key_head_count + head);
    const double decay = std::exp(weights_->decay[head] * std::log1p(std::exp(a[cell] + weights_->time_bias[head])));
    const auto state = std::span(states_).subspan(head * width * width, width * width);
    Head readout;
    for (size_t column = 0; column < width; ++column) {
      const auto cells = state.subspan(column * width, width);
      const double correction = sigmoid(b[cell]) * (value[column] - decay * dot(cells, key));
      for (size_t i = 0; i < width; ++i) cells[i] = decay * cells[i] + key[i] * correction;
      readout[column] = dot(cells, query);
    }
    const double scale = 1 / std::sqrt(dot(readout, readout) / width + weights_->epsilon);
    const double uncancelled = std::max(dot(state, state) * dot(query, query) / width, dot(readout, readout)) / width;
    for (size_t column = 0; column < width; ++column) {
      const double gate = gates[cell * width + column];
      const double gain = scale * weights_->norm[column] * gate * sigmoid(gate);
      outputs.push_back(readout[column] * gain);
      exposure += uncancelled * gain * gain;
    }
  }
  condition_ = std::max(std::sqrt(exposure / dot(outputs, outputs)), 1.0);
  return outputs;
}

}  // namespace pergola::testing
