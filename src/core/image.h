#pragma once

#include <cstdint>
#include <vector>

namespace pergola {

struct ImageSize {
  int width = 0;
  int height = 0;

  constexpr bool operator==(const ImageSize&) const = default;
};

struct Image {
  ImageSize size;
  std::vector<uint8_t> pixels;  // [y][x][red, green, blue]
};

}  // namespace pergola
