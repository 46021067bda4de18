// A safetensors file: whole, or its JSON header alone.
// Words: src/formats/safetensors.cpp
#include "formats/safetensors.h"

#include "driver/fuzzer.h"
#include "formats/helpers.h"
#include "safetensors_header.h"

namespace pergola::testing {

std::vector<std::string> seeds() {
  const std::string header = R"({"__metadata__": {"format": "pt"},
    "a": {"dtype": "BF16", "shape": [2, 4], "data_offsets": [0, 16]},
    "b": {"dtype": "F32", "shape": [], "data_offsets": [16, 20]},
    "c": {"dtype": "F16", "shape": [0], "data_offsets": [20, 20]}})";
  return {header, with_length(header) + std::string(20, 'x')};
}

void try_input(std::string_view input) {
  write_file("model.safetensors",
             input.starts_with('{') ? with_length(input) + std::string(64, 'x') : std::string(input));
  const SafetensorsFile file("model.safetensors");
  const std::span<const std::byte> whole = file.file().bytes();
  for (const Safetensor& tensor : file.tensors()) {
    EXPECT_TRUE(tensor.bytes.begin() >= whole.begin() && tensor.bytes.end() <= whole.end());
    file.floats(tensor.name);
  }
}

}  // namespace pergola::testing
