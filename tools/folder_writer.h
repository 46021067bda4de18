#pragma once

#include <filesystem>

#include "formats/checkpoint.h"

namespace pergola {

// Writes a Qwen checkpoint of EXL3 or unquantized weights as a text-only Hugging Face folder.
void write_folder(const Checkpoint& checkpoint, const std::filesystem::path& folder);

}  // namespace pergola
