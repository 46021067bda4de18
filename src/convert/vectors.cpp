#include "convert/vectors.h"

#include <functional>
#include <numeric>

namespace pergola::convert {

void add_scaled(float factor, const float* source, size_t count, float* target) {
  for (size_t index = 0; index < count; ++index) target[index] += factor * source[index];
}

void scale(float factor, std::span<float> values) {
  for (float& value : values) value *= factor;
}

double dot(std::span<const float> first, std::span<const float> second) {
  return std::transform_reduce(first.begin(), first.end(), second.begin(), 0.0, std::plus(), std::multiplies<double>());
}

double mean_of(std::span<const float> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

}  // namespace pergola::convert
