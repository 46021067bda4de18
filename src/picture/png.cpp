#include <png.h>

#include <cstring>

#include "core/error.h"
#include "picture/decoder.h"

namespace pergola {
namespace {

[[noreturn]] void refuse(png_structp, const char* reason) { fail("the PNG picture is damaged: {}", reason); }

struct PngHandles {
  PngHandles() = default;
  PngHandles(const PngHandles&) = delete;
  ~PngHandles() { png_destroy_read_struct(&png, &info, nullptr); }

  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, refuse, [](png_structp, const char*) {});
  png_infop info = png_create_info_struct(png);
};

class PngDecoder final : public PictureDecoder, PngHandles {
 public:
  explicit PngDecoder(std::string_view file) : rest_(file) {
    png_set_read_fn(png, &rest_, [](png_structp reader, png_bytep destination, size_t count) {
      auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(reader));
      if (count > rest.size()) refuse(reader, "it ends early");
      std::memcpy(destination, rest.data(), count);
      rest.remove_prefix(count);
    });
    // Text and colour profiles are of no use here, and may unpack to any size.
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT, reinterpret_cast<png_const_bytep>("eXIf"), 1);
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    png_read_info(png, info);
    size = {static_cast<int>(png_get_image_width(png, info)), static_cast<int>(png_get_image_height(png, info))};
    png_uint_32 exif_bytes = 0;
    png_bytep exif_start = nullptr;
    png_get_eXIf_1(png, info, &exif_bytes, &exif_start);
    exif = {reinterpret_cast<const char*>(exif_start), exif_bytes};
  }

  void decode(std::vector<uint8_t>& pixels) override {
    png_set_expand(png);
    png_set_scale_16(png);
    png_set_gray_to_rgb(png);
    const int pass_count = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    const size_t line = png_get_rowbytes(png, info);
    // Every pass of an interlaced picture adds to the rows of the ones before.
    const size_t kept_rows = pass_count > 1 ? size.height : 1;
    const auto rows = std::make_unique_for_overwrite<uint8_t[]>(kept_rows * line);
    for (int pass = 1; pass <= pass_count; ++pass) {
      for (int y = 0; y < size.height; ++y) {
        uint8_t* row = &rows[y % kept_rows * line];
        png_read_row(png, row, nullptr);
        if (pass < pass_count) continue;
        if (png_get_channels(png, info) == 4) {
          append_over_white({row, line}, pixels);
        } else {
          pixels.insert(pixels.end(), row, row + line);
        }
      }
    }
  }

 private:
  std::string_view rest_;
};

}  // namespace

std::unique_ptr<PictureDecoder> open_png(std::string_view file) { return std::make_unique<PngDecoder>(file); }

}  // namespace pergola
