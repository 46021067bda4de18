#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "picture/picture.h"

namespace pergola {
namespace {

// The neighbouring source pixels that make up one new pixel along an axis.
struct Window {
  size_t first = 0;
  std::vector<float> weights;
};

// Keys' cubic, with a = -0.5.
double cubic(double distance) {
  const double x = std::abs(distance);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

std::vector<Window> windows_of(int old_length, int new_length) {
  const double step = static_cast<double>(old_length) / new_length;
  // Widening the filter as the picture shrinks is what removes aliases.
  const double spread = std::max(step, 1.0);
  std::vector<Window> windows(new_length);
  for (int index = 0; index < new_length; ++index) {
    const double centre = (index + 0.5) * step;
    const int first = std::max(static_cast<int>(std::lround(centre - 2 * spread)), 0);
    const int end = std::min(static_cast<int>(std::lround(centre + 2 * spread)), old_length);
    std::vector<float>& weights = windows[index].weights;
    windows[index].first = first;
    for (int place = first; place < end; ++place) {
      weights.push_back(static_cast<float>(cubic((place + 0.5 - centre) / spread)));
    }
    const float total = std::reduce(weights.begin(), weights.end());
    for (float& weight : weights) weight /= total;
  }
  return windows;
}

// The sums start at a half, so that cutting them off rounds.
void store_bytes(const float* __restrict sums, size_t count, uint8_t* __restrict bytes) {
  for (size_t index = 0; index < count; ++index) {
    bytes[index] = static_cast<uint8_t>(std::clamp<int16_t>(static_cast<int16_t>(sums[index]), 0, 255));
  }
}

Image resize_across(const Image& image, int width) {
  // A pixel's three channels, and whatever follows them.
  using Pixel = float __attribute__((vector_size(16)));
  const std::vector<Window> windows = windows_of(image.size.width, width);
  const size_t old_line = size_t{3} * image.size.width;
  const size_t line = size_t{3} * width;
  Image result = {{width, image.size.height}, std::vector<uint8_t>(line * image.size.height)};
  std::vector<float> values(old_line + 1);
  std::vector<float> sums(line + 1);
  for (int y = 0; y < image.size.height; ++y) {
    std::copy_n(&image.pixels[y * old_line], old_line, values.data());
    float* destination = sums.data();
    for (const Window& window : windows) {
      Pixel sum = {0.5F, 0.5F, 0.5F, 0.5F};
      const float* source = &values[3 * window.first];
      for (const float weight : window.weights) {
        Pixel pixel;
        std::memcpy(&pixel, source, sizeof pixel);
        sum += pixel * weight;
        source += 3;
      }
      std::memcpy(destination, &sum, sizeof sum);
      destination += 3;
    }
    store_bytes(sums.data(), line, &result.pixels[y * line]);
  }
  return result;
}

Image resize_down(const Image& image, int height) {
  const std::vector<Window> windows = windows_of(image.size.height, height);
  const size_t line = size_t{3} * image.size.width;
  Image result = {{image.size.width, height}, std::vector<uint8_t>(line * height)};
  // Each source row is widened once, into a ring that holds the rows of a window.
  size_t ring_size = 0;
  for (const Window& window : windows) ring_size = std::max(ring_size, window.weights.size());
  std::vector<float> ring(ring_size * line);
  std::vector<float> sums(line);
  size_t widened = 0;
  for (int y = 0; y < height; ++y) {
    const Window& window = windows[y];
    for (; widened < window.first + window.weights.size(); ++widened) {
      std::copy_n(&image.pixels[widened * line], line, &ring[widened % ring_size * line]);
    }
    std::ranges::fill(sums, 0.5F);
    for (size_t tap = 0; tap < window.weights.size(); ++tap) {
      const float* source = &ring[(window.first + tap) % ring_size * line];
      const float weight = window.weights[tap];
      for (size_t index = 0; index < line; ++index) sums[index] += weight * source[index];
    }
    store_bytes(sums.data(), line, &result.pixels[y * line]);
  }
  return result;
}

}  // namespace

Image resize(Image image, ImageSize size) {
  if (image.size.width != size.width) image = resize_across(image, size.width);
  if (image.size.height != size.height) image = resize_down(image, size.height);
  return image;
}

}  // namespace pergola
