#include <webp/decode.h>
#include <webp/demux.h>

#include "core/error.h"
#include "picture/decoder.h"

namespace pergola {
namespace {

[[noreturn]] void refuse() { fail("the WebP picture is damaged"); }

class WebpDecoder final : public PictureDecoder {
 public:
  explicit WebpDecoder(std::string_view file) : data_{reinterpret_cast<const uint8_t*>(file.data()), file.size()} {
    if (!container_ || WebPDemuxGetFrame(container_.get(), 1, &frame_) == 0) refuse();
    size = {static_cast<int>(WebPDemuxGetI(container_.get(), WEBP_FF_CANVAS_WIDTH)),
            static_cast<int>(WebPDemuxGetI(container_.get(), WEBP_FF_CANVAS_HEIGHT))};
    WebPChunkIterator chunk;
    if (WebPDemuxGetChunk(container_.get(), "EXIF", 1, &chunk) != 0) {
      exif = {reinterpret_cast<const char*>(chunk.chunk.bytes), chunk.chunk.size};
    }
  }

  // An animation's frame may cover only a part of the canvas.
  void decode(std::vector<uint8_t>& pixels) override {
    int width = 0;
    int height = 0;
    const std::unique_ptr<uint8_t, decltype(&WebPFree)> rgba(
        WebPDecodeRGBA(frame_.fragment.bytes, frame_.fragment.size, &width, &height), WebPFree);
    if (!rgba || frame_.x_offset + width > size.width || frame_.y_offset + height > size.height) refuse();
    const size_t line = size_t{4} * width;
    for (size_t y = 0; y < static_cast<size_t>(height); ++y) {
      pixels.resize(3 * ((frame_.y_offset + y) * size.width + frame_.x_offset), 255);
      append_over_white({rgba.get() + y * line, line}, pixels);
    }
    pixels.resize(size_t{3} * size.width * size.height, 255);
  }

 private:
  WebPData data_;
  std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> container_ = {WebPDemux(&data_), WebPDemuxDelete};
  WebPIterator frame_ = {};
};

}  // namespace

std::unique_ptr<PictureDecoder> open_webp(std::string_view file) { return std::make_unique<WebpDecoder>(file); }

}  // namespace pergola
