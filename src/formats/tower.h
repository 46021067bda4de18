#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "formats/matrix.h"

// The vision tower's weights, whichever file they came from.
namespace pergola {

inline constexpr int patch_side = 16;
inline constexpr int patch_values = 3 * patch_side * patch_side;
// A token stands for a cell of two by two patches.
inline constexpr int cell_side = 2 * patch_side;
inline constexpr int cell_patches = 4;
inline constexpr int position_side = 48;  // Of the learned grid of positions.
inline constexpr int max_tower_width = 1536;

struct TowerConfig {
  int depth = 0;
  int width = 0;
  int head_count = 0;
  int feed_forward_size = 0;
  int output_size = 0;
  float epsilon = 1e-6F;

  constexpr int head_size() const { return width / head_count; }
};

// One sublayer: output(mix(inputs(LayerNorm x))). Every matrix has a bias.
struct TowerPart {
  enum class Kind : uint8_t { embedding, attention, feed_forward, merger };

  Kind kind = Kind::embedding;
  std::vector<float> norm_weight, norm_bias;
  std::vector<Matrix> inputs;  // None in the embedding; q, k and v in attention; otherwise one.
  Matrix output;               // The embedding's reads a patch in the order of Image::pixels.
  Matrix positions;            // The embedding's alone: a row for each place of the grid.

  constexpr int row_patches() const { return kind == Kind::merger ? cell_patches : 1; }
};

struct TowerWeights {
  TowerConfig config;
  std::vector<TowerPart> parts;  // In the order in which they run.
  std::string origin;            // Where it was found, for users.
  std::string fingerprint;       // Differs whenever the weights may differ.
  // What the matrices point into, unless the checkpoint that gave them does.
  std::vector<std::shared_ptr<const void>> storage;
};

// An mmproj file, or one of Ollama's models, which have the tower inside.
std::unique_ptr<TowerWeights> open_gguf_tower(const std::filesystem::path& path);

// The tower of an mmproj file that lies with a GGUF model and fits its hidden size, or null.
std::unique_ptr<TowerWeights> find_tower_beside(const std::filesystem::path& model, int hidden_size);

// Those of `paths` that may hold the tower of the GGUF file `model`, the best first. Files that are named after
// something else come last, and only if `is_one_model` says that all of `paths` belong together.
std::vector<std::string> rank_tower_files(const std::vector<std::string>& paths, const std::string& model,
                                          bool is_one_model);

// Seeded random weights: EXL3 at six bits if `quantized`, and otherwise F16.
std::unique_ptr<TowerWeights> synthetic_tower(const TowerConfig& config, bool quantized);

}  // namespace pergola
