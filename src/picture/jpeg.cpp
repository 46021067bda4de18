#include <array>
#include <cstdio>

#include "core/error.h"
#include "picture/decoder.h"

// After <cstdio>, whose types it uses.
#include <jpeglib.h>
// After <jpeglib.h>, whose version decides the messages' numbers.
#include <jerror.h>

namespace pergola {
namespace {

// Each scan of a progressive file passes over the whole picture, and may take only a few bytes. Encoders write ten.
constexpr int max_scans = 64;

[[noreturn]] void refuse(j_common_ptr reader) {
  std::array<char, JMSG_LENGTH_MAX> reason = {};
  reader->err->format_message(reader, reason.data());
  fail("the JPEG picture is damaged or of a rare kind: {}", reason.data());
}

// The library would fill what is missing with grey, and go on.
void judge_warning(j_common_ptr reader, int level) {
  const int code = reader->err->msg_code;
  const bool loses_pixels =
      code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC;
  if (level < 0 && loses_pixels) refuse(reader);
}

struct JpegHandles {
  JpegHandles() {
    jpeg.err = jpeg_std_error(&errors);
    errors.error_exit = refuse;
    errors.emit_message = judge_warning;
    jpeg_create_decompress(&jpeg);
    progress.progress_monitor = [](j_common_ptr reader) {
      if (reinterpret_cast<j_decompress_ptr>(reader)->input_scan_number > max_scans) {
        fail("the JPEG picture has more than {} scans", max_scans);
      }
    };
    jpeg.progress = &progress;
  }
  JpegHandles(const JpegHandles&) = delete;
  ~JpegHandles() { jpeg_destroy_decompress(&jpeg); }

  jpeg_error_mgr errors = {};
  jpeg_progress_mgr progress = {};
  jpeg_decompress_struct jpeg = {};
};

class JpegDecoder final : public PictureDecoder, JpegHandles {
 public:
  explicit JpegDecoder(std::string_view file) {
    jpeg_mem_src(&jpeg, reinterpret_cast<const unsigned char*>(file.data()), file.size());
    jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&jpeg, TRUE);
    size = {static_cast<int>(jpeg.image_width), static_cast<int>(jpeg.image_height)};
    for (jpeg_saved_marker_ptr marker = jpeg.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view content(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (exif.empty() && content.starts_with("Exif")) exif = content;
    }
  }

  void decode(std::vector<uint8_t>& pixels) override {
    const bool has_inks = jpeg.out_color_space == JCS_CMYK;
    if (!has_inks) jpeg.out_color_space = JCS_RGB;
    jpeg_start_decompress(&jpeg);
    std::vector<uint8_t> inks(has_inks ? size_t{4} * size.width : 0);
    for (int y = 0; y < size.height; ++y) {
      uint8_t* row = append_bytes(pixels, size_t{3} * size.width);
      JSAMPROW destination = has_inks ? inks.data() : row;
      jpeg_read_scanlines(&jpeg, &destination, 1);
      // Files hold each ink as the share of light that it lets through.
      for (size_t index = 0; index < inks.size() / 4 * 3; ++index) {
        const uint8_t* pixel = &inks[index / 3 * 4];
        row[index] = static_cast<uint8_t>((pixel[index % 3] * pixel[3] + 127) / 255);
      }
    }
  }
};

}  // namespace

std::unique_ptr<PictureDecoder> open_jpeg(std::string_view file) { return std::make_unique<JpegDecoder>(file); }

}  // namespace pergola
