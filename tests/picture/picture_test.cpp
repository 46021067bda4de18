#include "picture/picture.h"

#include <gmock/gmock.h>

#include "core/error.h"
#include "core/numeric.h"
#include "formats/safetensors.h"
#include "support/paths.h"

namespace pergola::testing {
namespace {

using ::testing::HasSubstr;

std::string data_file(const std::string& name) {
  return std::string(MappedFile(source_path("tests/picture/data") / name).text());
}

const SafetensorsFile& pillow_pixels() {
  static const SafetensorsFile file(source_path("tests/picture/data/pixels.safetensors"));
  return file;
}

std::string refusal(std::string_view file) {
  try {
    read_picture(file, fit_picture(measure_picture(file), {1, 1}));
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(Picture, DecodesAndResizesAsPillowDoes) {
  EXPECT_EQ(pillow_pixels().tensors().size(), 30);
  for (const Safetensor& expected : pillow_pixels().tensors()) {
    SCOPED_TRACE(expected.name);
    const std::string name = expected.name.substr(0, expected.name.find(' '));
    const ImageSize size = {static_cast<int>(expected.shape[1]), static_cast<int>(expected.shape[0])};
    EXPECT_EQ(measure_picture(data_file(name)) == size, name == expected.name);
    const Image image = read_picture(data_file(name), size);
    ASSERT_EQ(image.pixels.size(), expected.bytes.size());
    int worst = 0;
    for (size_t i = 0; i < image.pixels.size(); ++i) {
      worst = std::max(worst, std::abs(image.pixels[i] - std::to_integer<int>(expected.bytes[i])));
    }
    EXPECT_LE(worst, 1);
  }
}

TEST(Picture, FitsAsTheReferenceDoes) {
  const auto cells = [](int width, int height, int max_tokens = 16384) {
    const ImageSize size = fit_picture({width, height}, {.max_tokens = max_tokens});
    return std::pair(size.width / 32, size.height / 32);
  };
  EXPECT_EQ(cells(1920, 1080), std::pair(60, 34));
  EXPECT_EQ(cells(336, 368), std::pair(10, 12));  // Ties go to even.
  EXPECT_EQ(cells(1, 1), std::pair(8, 8));
  EXPECT_EQ(cells(23, 17), std::pair(10, 7));
  EXPECT_EQ(cells(8000, 6000), std::pair(147, 110));
  EXPECT_EQ(cells(3840, 2160, 4096), std::pair(85, 48));
}

TEST(Picture, AlwaysKeepsToTheTokenLimit) {
  for (uint64_t trial = 0; trial < 20000; ++trial) {
    const auto draw = [&](int index, int most) {
      return 1 + static_cast<int>(random_bits(trial, index) % most >> random_bits(trial, index + 8) % 8);
    };
    const PictureLimits limits = {draw(0, 4096), draw(1, 4096)};
    const auto [width, height] = fit_picture({draw(2, 9000), draw(3, 9000)}, limits);
    ASSERT_TRUE(width >= 32 && height >= 32 && width % 32 == 0 && height % 32 == 0) << trial;
    ASSERT_LE(width / 32 * (height / 32), limits.max_tokens) << trial;
  }
}

TEST(Picture, RefusesFilesThatEndEarly) {
  EXPECT_THAT(refusal(""), HasSubstr("not a PNG, JPEG, WebP or GIF"));
  EXPECT_THAT(refusal("<svg xmlns="), HasSubstr("not a PNG, JPEG, WebP or GIF"));
  for (const char* name :
       {"rgb.png", "interlaced-16.png", "rgb.jpg", "progressive.jpg", "lossy.webp", "interlaced.gif"}) {
    const std::string file = data_file(name);
    // What follows the pixels may be missing.
    for (size_t size = 12; size + 24 < file.size(); ++size) {
      ASSERT_THAT(refusal(file.substr(0, size)), HasSubstr("damaged")) << name << " cut at " << size;
    }
  }
}

TEST(Picture, RefusesHugeAndThinPicturesByTheirHeaders) {
  std::string gif = data_file("animated.gif");
  EXPECT_THAT(refusal(gif.replace(6, 4, "\xFF\xFF\xFF\xFF")), HasSubstr("65535 by 65535 pixels"));
  EXPECT_THAT(refusal(gif.replace(6, 4, "\xFF\xFF\x11\x00", 4)), HasSubstr("200 times"));
  std::string jpeg = data_file("rgb.jpg");
  EXPECT_THAT(refusal(jpeg.replace(jpeg.find("\xFF\xC0") + 5, 4, "\xEA\x60\xEA\x60")), HasSubstr("60000 by 60000"));
}

TEST(Picture, DamagedFilesGiveAnErrorOrAWholePicture) {
  int refused = 0;
  uint64_t draws = 0;
  for (const Safetensor& entry : pillow_pixels().tensors()) {
    const std::string sound = data_file(entry.name.substr(0, entry.name.find(' ')));
    for (int trial = 0; trial < 100; ++trial) {
      std::string file = sound;
      for (int change = 0; change <= trial % 3; ++change) {
        const uint64_t bits = random_bits(1, draws++);
        file[bits % file.size()] = static_cast<char>(bits >> 56);
      }
      try {
        if (const ImageSize size = measure_picture(file); size.width * size.height > 100000) continue;
        ASSERT_EQ(read_picture(file, {32, 64}).pixels.size(), 3 * 32 * 64) << entry.name;
      } catch (const Error&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace pergola::testing
