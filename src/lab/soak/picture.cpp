#include "lab/soak/picture.h"

#include <openssl/evp.h>
#include <png.h>

#include <array>
#include <vector>

#include "core/error.h"

namespace pergola::lab {

std::string random_picture(Dice& dice) {
  const int width = dice.between(200, 320);
  const int height = dice.between(200, 320);
  std::array<uint8_t, 6> palette{240, 240, 240};  // The ground, and then the square.
  for (int channel = 3; channel < 6; ++channel) palette[channel] = dice.between(0, 220);
  std::vector<uint8_t> pixels;
  for (int y = 0; y < height; ++y) {
    for (int x = 0; x < width; ++x) pixels.push_back(x * 3 / width == 1 && y * 3 / height == 1 ? 1 : 0);
  }

  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<uint32_t>(width),
                  .height = static_cast<uint32_t>(height),
                  .format = PNG_FORMAT_RGB_COLORMAP,
                  .colormap_entries = 2};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::vector<uint8_t> file(size);
  if (png_image_write_to_memory(&image, file.data(), &size, 0, pixels.data(), 0, palette.data()) == 0) {
    fail("cannot make a picture: {}", image.message);
  }
  std::string text(2 * size, '\0');
  text.resize(EVP_EncodeBlock(reinterpret_cast<uint8_t*>(text.data()), file.data(), static_cast<int>(size)));
  return "data:image/png;base64," + text;
}

}  // namespace pergola::lab
