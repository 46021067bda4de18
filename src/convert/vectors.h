#pragma once

#include <cstddef>
#include <span>

// Arithmetic on runs of floats in host memory.
namespace pergola::convert {

// target += factor * source.
void add_scaled(float factor, const float* source, size_t count, float* target);
void scale(float factor, std::span<float> values);
double dot(std::span<const float> first, std::span<const float> second);
double mean_of(std::span<const float> values);

}  // namespace pergola::convert
