#include <gif_lib.h>

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "picture/decoder.h"

namespace pergola {
namespace {

void require(bool is_sound) {
  if (!is_sound) fail("the GIF picture is damaged");
}

struct CloseGif {
  void operator()(GifFileType* gif) const { DGifCloseFile(gif, nullptr); }
};

// It reads up to the first frame by itself, since DGifSlurp would decode a whole animation.
class GifDecoder final : public PictureDecoder {
 public:
  explicit GifDecoder(std::string_view file) : rest_(file), gif_(DGifOpen(&rest_, read, nullptr)) {
    require(gif_ != nullptr);
    GifRecordType record = UNDEFINED_RECORD_TYPE;
    while (DGifGetRecordType(gif_.get(), &record) == GIF_OK && record == EXTENSION_RECORD_TYPE) read_extension();
    require(record == IMAGE_DESC_RECORD_TYPE && DGifGetImageDesc(gif_.get()) == GIF_OK);
    const GifImageDesc& frame = gif_->Image;
    require(frame.Width > 0 && frame.Height > 0);
    size = {std::max(gif_->SWidth, frame.Left + frame.Width), std::max(gif_->SHeight, frame.Top + frame.Height)};
  }

  void decode(std::vector<uint8_t>& pixels) override {
    const GifImageDesc& frame = gif_->Image;
    const ColorMapObject* palette = frame.ColorMap != nullptr ? frame.ColorMap : gif_->SColorMap;
    require(palette != nullptr);
    const size_t width = frame.Width;
    const auto indexes = std::make_unique_for_overwrite<GifPixelType[]>(width * frame.Height);
    const auto read_rows = [&](int first, int step) {
      for (int y = first; y < frame.Height; y += step) {
        require(DGifGetLine(gif_.get(), &indexes[y * width], frame.Width) == GIF_OK);
      }
    };
    read_rows(0, frame.Interlace ? 8 : 1);
    for (int step = 8; frame.Interlace && step > 1; step /= 2) read_rows(step / 2, step);

    pixels.assign(size_t{3} * size.width * size.height, 255);
    for (size_t y = 0; y < static_cast<size_t>(frame.Height); ++y) {
      uint8_t* row = &pixels[3 * ((frame.Top + y) * size.width + frame.Left)];
      for (size_t x = 0; x < width; ++x) {
        const int index = indexes[y * width + x];
        if (index != transparent_ && index < palette->ColorCount) std::memcpy(row + 3 * x, &palette->Colors[index], 3);
      }
    }
  }

 private:
  static int read(GifFileType* gif, GifByteType* destination, int wanted) {
    auto& rest = *static_cast<std::string_view*>(gif->UserData);
    const size_t count = rest.copy(reinterpret_cast<char*>(destination), wanted);
    rest.remove_prefix(count);
    return static_cast<int>(count);
  }

  void read_extension() {
    int code = 0;
    GifByteType* block = nullptr;
    require(DGifGetExtension(gif_.get(), &code, &block) == GIF_OK);
    GraphicsControlBlock control;
    if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr &&
        DGifExtensionToGCB(block[0], block + 1, &control) == GIF_OK) {
      transparent_ = control.TransparentColor;
    }
    while (block != nullptr) require(DGifGetExtensionNext(gif_.get(), &block) == GIF_OK);
  }

  std::string_view rest_;
  std::unique_ptr<GifFileType, CloseGif> gif_;
  int transparent_ = NO_TRANSPARENT_COLOR;
};

}  // namespace

std::unique_ptr<PictureDecoder> open_gif(std::string_view file) { return std::make_unique<GifDecoder>(file); }

}  // namespace pergola
