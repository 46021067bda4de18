#pragma once

#include <filesystem>

#include "core/mapped_file.h"
#include "formats/checkpoint.h"
#include "formats/tower.h"

// The JSON files of a Hugging Face folder, and Ollama's.
namespace pergola {

struct FolderConfig {
  ModelConfig model;
  bool tied_embeddings = false;
  std::vector<Token> stop_tokens;
};

// Reads config.json, refusing by name whatever the engine cannot run.
FolderConfig read_folder_config(const MappedFile& file);

TowerConfig read_folder_tower_config(const std::filesystem::path& folder);

TextAssets read_folder_text_assets(const std::filesystem::path& folder, const FolderConfig& config);

struct OllamaManifest {
  std::filesystem::path model;  // The GGUF blob.
  std::filesystem::path tower;  // Empty unless it is a blob of its own.
  std::string name;
  std::optional<SamplingDefaults> sampling;
};

// Reads models/manifests/HOST/OWNER/MODEL/TAG; empty if the file does not lie in such a place.
std::optional<OllamaManifest> read_ollama_manifest(const std::filesystem::path& path);

}  // namespace pergola
