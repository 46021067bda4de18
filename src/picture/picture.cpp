#include "picture/picture.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "formats/tower.h"
#include "picture/decoder.h"

namespace pergola {
namespace {

using namespace std::string_view_literals;

std::unique_ptr<PictureDecoder> open_by_signature(std::string_view file) {
  if (file.starts_with("\x89PNG")) return open_png(file);
  if (file.starts_with("\xFF\xD8\xFF")) return open_jpeg(file);
  if (file.starts_with("GIF8")) return open_gif(file);
  if (file.size() >= 12 && file.starts_with("RIFF") && file.substr(8, 4) == "WEBP") return open_webp(file);
  fail("this is not a PNG, JPEG, WebP or GIF picture");
}

std::unique_ptr<PictureDecoder> open_decoder(std::string_view file) {
  std::unique_ptr<PictureDecoder> decoder = open_by_signature(file);
  const auto [width, height] = decoder->size;
  if (width <= 0 || height <= 0) fail("the picture is empty");
  if (int64_t{width} * height > max_picture_pixels) {
    fail("the picture is {} by {} pixels, and the most is {} million", width, height, max_picture_pixels / 1000000);
  }
  if (std::max(width, height) > max_aspect_ratio * std::min(width, height)) {
    fail("the picture is {} by {} pixels, and one side may be at most {} times the other", width, height,
         max_aspect_ratio);
  }
  return decoder;
}

// Upright pixel (x, y) is the stored one after swapping the two, and then counting either from the far side.
struct Orientation {
  bool swaps = false;
  bool mirrors_x = false;
  bool mirrors_y = false;

  ImageSize apply(ImageSize size) const { return swaps ? ImageSize{size.height, size.width} : size; }
};

// Damaged metadata leave the picture as it is stored.
Orientation read_orientation(std::string_view exif) {
  if (exif.starts_with("Exif\0\0"sv)) exif.remove_prefix(6);
  const auto number = [exif](size_t offset, size_t bytes) {
    size_t value = 0;
    for (size_t i = 0; i < bytes && offset + bytes <= exif.size(); ++i) {
      value = value << 8 | static_cast<uint8_t>(exif[offset + (exif.starts_with("II") ? bytes - 1 - i : i)]);
    }
    return value;
  };
  constexpr size_t orientation_tag = 0x112;
  constexpr size_t entry_bytes = 12;
  const size_t directory = number(4, 4);
  for (size_t index = 0; index < number(directory, 2); ++index) {
    const size_t entry = directory + 2 + index * entry_bytes;
    const size_t code = number(entry + 8, 2);
    if (number(entry, 2) != orientation_tag || code > 8) continue;
    return {code >= 5, code == 2 || code == 3 || code >= 7, code == 3 || code == 4 || code == 6 || code == 7};
  }
  return {};
}

Image turn_upright(Image stored, Orientation orientation) {
  if (!orientation.swaps && !orientation.mirrors_x && !orientation.mirrors_y) return stored;
  Image upright = {orientation.apply(stored.size), std::vector<uint8_t>(stored.pixels.size())};
  uint8_t* destination = upright.pixels.data();
  for (int y = 0; y < upright.size.height; ++y) {
    for (int x = 0; x < upright.size.width; ++x, destination += 3) {
      size_t column = orientation.swaps ? y : x;
      size_t row = orientation.swaps ? x : y;
      if (orientation.mirrors_x) column = stored.size.width - 1 - column;
      if (orientation.mirrors_y) row = stored.size.height - 1 - row;
      std::memcpy(destination, &stored.pixels[3 * (row * stored.size.width + column)], 3);
    }
  }
  return upright;
}

}  // namespace

void append_over_white(std::span<const uint8_t> rgba, std::vector<uint8_t>& pixels) {
  uint8_t* destination = append_bytes(pixels, rgba.size() / 4 * 3);
  for (size_t index = 0; index < rgba.size(); index += 4, destination += 3) {
    const unsigned alpha = rgba[index + 3];
    std::memcpy(destination, &rgba[index], 3);
    if (alpha == 255) continue;
    for (int channel = 0; channel < 3; ++channel) {
      destination[channel] = static_cast<uint8_t>(255 - ((255 - destination[channel]) * alpha + 127) / 255);
    }
  }
}

ImageSize measure_picture(std::string_view file) {
  const std::unique_ptr<PictureDecoder> decoder = open_decoder(file);
  return read_orientation(decoder->exif).apply(decoder->size);
}

ImageSize fit_picture(ImageSize size, PictureLimits limits) {
  constexpr double cell_area = cell_side * cell_side;
  const double width = size.width;
  const double height = size.height;
  double columns = std::nearbyint(width / cell_side);
  double rows = std::nearbyint(height / cell_side);
  if (columns * rows < limits.min_tokens) {
    const double growth = std::sqrt(limits.min_tokens * cell_area / (width * height));
    columns = std::ceil(width * growth / cell_side);
    rows = std::ceil(height * growth / cell_side);
  }
  if (columns * rows > limits.max_tokens) {
    const double shrinkage = std::sqrt(width * height / (limits.max_tokens * cell_area));
    // A strip less than a cell high is made one cell high, and must still keep to the limit.
    columns = std::clamp<double>(std::floor(width / shrinkage / cell_side), 1, limits.max_tokens);
    rows = std::clamp<double>(std::floor(height / shrinkage / cell_side), 1, limits.max_tokens);
  }
  return {static_cast<int>(columns) * cell_side, static_cast<int>(rows) * cell_side};
}

Image read_picture(std::string_view file, ImageSize size) {
  const std::unique_ptr<PictureDecoder> decoder = open_decoder(file);
  const Orientation orientation = read_orientation(decoder->exif);
  Image stored = {decoder->size};
  stored.pixels.reserve(size_t{3} * stored.size.width * stored.size.height);
  decoder->decode(stored.pixels);
  return turn_upright(resize(std::move(stored), orientation.apply(size)), orientation);
}

}  // namespace pergola
