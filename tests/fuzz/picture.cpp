// A picture's file.
// Words: src/picture/picture.cpp
#include "picture/picture.h"

#include "driver/fuzzer.h"
#include "formats/helpers.h"

namespace pergola::testing {

std::vector<std::string> seeds() {
  std::vector<std::string> files;
  for (const auto& entry : std::filesystem::directory_iterator(source_path("tests/picture/data"))) {
    if (entry.path().extension() != ".safetensors") files.push_back(read_file(entry.path()));
  }
  return files;
}

void try_input(std::string_view input) {
  const ImageSize stored = measure_picture(input);
  const ImageSize size = fit_picture(stored, {1, 2});
  // Larger ones only take longer.
  if (stored.width * stored.height > 20'000) return;
  EXPECT_EQ(read_picture(input, size).pixels.size(), 3 * size.width * size.height);
}

}  // namespace pergola::testing
