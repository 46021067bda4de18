#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/tensor_list.h"
#include "formats/tensor_type.h"

// How the formats spell tensors and files.
namespace pergola {

// A tensor's name in a folder, less its suffix. `prefix` is the trunk's, such as "model.language_model.".
std::string folder_tensor_stem(const TensorSpec& spec, std::string_view prefix);
// The suffix of the unquantized tensor: ".weight" or nothing.
const char* folder_tensor_suffix(const TensorSpec& spec);

// A tensor's name in a GGUF file. All the experts of a layer share one.
std::string gguf_tensor_name(const TensorSpec& spec, bool is_llama);

// For NAME-00002-of-00003.EXTENSION, all three names; for any other name, that one.
std::vector<std::string> split_file_parts(const std::string& name);
// The name without folders, part number and extension.
std::string model_file_stem(const std::string& name);

// Whether a file's name suggests a GGUF model or its first part, as against a vision tower, a draft or an imatrix.
bool is_gguf_model_name(const std::string& name);

// "mul1", "mcg" or "3inst".
std::string_view codebook_name(Codebook codebook);
// "EXL3 4.0 bpw mul1"
std::string describe_exl3(double bits_per_weight, Codebook codebook);

}  // namespace pergola
