#include <fmt/format.h>

#include <cmath>

#include "formats/synthetic.h"
#include "formats/tower/reader.h"

namespace pergola {

std::unique_ptr<TowerWeights> synthetic_tower(const TowerConfig& config, bool quantized) {
  const auto make = [quantized](const std::string& name, int outputs, int inputs) -> std::optional<Matrix> {
    if (name == second_frame_name) return std::nullopt;
    const uint64_t seed = seed_of(name);
    // Sharp attention shows mistakes that an even one would average away.
    const float gain = name.ends_with("q_proj.weight") ? 2 : 1;
    const float rms = outputs == 1 || name == "pos_embed.weight" ? 0.25F : gain / std::sqrt(static_cast<float>(inputs));
    Matrix matrix = {.name = name, .type = TensorType::f16, .outputs = outputs, .inputs = inputs};
    if (!quantized || outputs == 1 || name.find("_embed.") != std::string::npos) {
      matrix.synthetic = synthetic_blocks(matrix.type, rms, seed);
      return matrix;
    }
    matrix.type = TensorType::exl3;
    matrix.synthetic = {seed, {255}, {0}};
    matrix.half_bits = 12;
    matrix.input_scales = random_scales(inputs, rms, seed + 1);
    matrix.output_scales = random_scales(outputs, 1, seed + 2);
    return matrix;
  };
  std::unique_ptr<TowerWeights> tower = read_tower(config, make);
  for (TowerPart& part : tower->parts) {
    for (float& weight : part.norm_weight) weight += 1;
  }
  tower->origin = "synthetic weights";
  tower->fingerprint = fmt::format("synthetic-{}-{}-{}-v1", config.depth, config.width, quantized);
  return tower;
}

}  // namespace pergola
