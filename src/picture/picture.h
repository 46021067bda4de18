#pragma once

#include <string_view>

#include "core/image.h"

// From a PNG, JPEG, WebP or GIF file, known by its bytes, to what the vision tower reads. An Error names any fault.
namespace pergola {

inline constexpr int64_t max_picture_pixels = int64_t{1} << 26;
inline constexpr int max_aspect_ratio = 200;

struct PictureLimits {
  int min_tokens = 64;
  int max_tokens = 4096;
};

// Upright, from the header alone.
ImageSize measure_picture(std::string_view file);

// The size, in whole cells, at which the model expects a picture.
ImageSize fit_picture(ImageSize size, PictureLimits limits);

// The first frame: upright, over white, and resized.
Image read_picture(std::string_view file, ImageSize size);

// Antialiased bicubic, as Pillow and torchvision do it.
Image resize(Image image, ImageSize size);

}  // namespace pergola
