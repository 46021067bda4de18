#pragma once

#include <filesystem>

#include "core/mapped_file.h"
#include "formats/checkpoint.h"

// The JSON files of a Hugging Face folder.
namespace pergola {

struct FolderConfig {
  ModelConfig model;
  bool tied_embeddings = false;
  std::vector<Token> stop_tokens;
};

// Reads config.json, refusing by name whatever the engine cannot run.
FolderConfig read_folder_config(const MappedFile& file);

TextAssets read_folder_text_assets(const std::filesystem::path& folder, const FolderConfig& config);

}  // namespace pergola
