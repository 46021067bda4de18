#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "formats/checkpoint.h"

namespace pergola {

// A GGUF file before it is written, open to editing so that tests can make each publisher's variant.
struct GgufContents {
  struct Tensor {
    std::vector<uint64_t> shape;  // The fastest dimension first.
    std::vector<Matrix> slices;   // One after another, all of one type...
    std::vector<float> floats;    // ...or these, as F32.
  };

  std::map<std::string, std::string> values;  // Encoded, type first.
  std::map<std::string, Tensor> tensors;

  void set_integer(const std::string& key, int value);
  void set_number(const std::string& key, double value);
  void set_string(const std::string& key, const std::string& value);
  void set_integers(const std::string& key, const std::vector<int>& list);
  void set_strings(const std::string& key, const std::vector<std::string>& list);

  void write(const std::filesystem::path& path) const;
};

// A Qwen checkpoint in any type but EXL3. The result refers to the checkpoint's bytes.
GgufContents to_gguf(const Checkpoint& checkpoint);

}  // namespace pergola
