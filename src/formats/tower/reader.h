#pragma once

#include <functional>
#include <optional>

#include "formats/tower.h"

namespace pergola {

// Finds a tensor by Hugging Face's name below `visual.`, such as "blocks.0.norm1.bias", and checks its size. A vector
// has one output.
using TowerTensorFinder = std::function<std::optional<Matrix>(const std::string& name, int outputs, int inputs)>;

// The patch embedding has a weight for each of two frames: [channel][frame][y][x] in one tensor, or else a tensor for
// each frame, of which the second has this name.
inline constexpr const char* second_frame_name = "patch_embed.proj.weight.1";

std::unique_ptr<TowerWeights> read_tower(const TowerConfig& config, const TowerTensorFinder& find);

}  // namespace pergola
