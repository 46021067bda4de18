#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "core/image.h"

namespace pergola {

// A file whose header has been read.
class PictureDecoder {
 public:
  PictureDecoder() = default;
  PictureDecoder(const PictureDecoder&) = delete;
  virtual ~PictureDecoder() = default;

  // Appends the rows as they are stored, so that a file that ends early has taken little memory.
  virtual void decode(std::vector<uint8_t>& pixels) = 0;

  ImageSize size;
  std::string_view exif;  // Lives as long as this object.
};

std::unique_ptr<PictureDecoder> open_png(std::string_view file);
std::unique_ptr<PictureDecoder> open_jpeg(std::string_view file);
std::unique_ptr<PictureDecoder> open_webp(std::string_view file);
std::unique_ptr<PictureDecoder> open_gif(std::string_view file);

inline uint8_t* append_bytes(std::vector<uint8_t>& pixels, size_t count) {
  pixels.resize(pixels.size() + count);
  return pixels.data() + pixels.size() - count;
}

void append_over_white(std::span<const uint8_t> rgba, std::vector<uint8_t>& pixels);

}  // namespace pergola
