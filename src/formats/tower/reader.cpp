#include "formats/tower/reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace pergola {
namespace {

void check(const TowerConfig& config) {
  const auto within = [](int value, int most) { return value > 0 && value <= most; };
  if (!within(config.depth, 256) || !within(config.feed_forward_size, 65536) || !within(config.output_size, 65536) ||
      config.output_size % 4 != 0 || !(config.epsilon > 0 && config.epsilon < 1)) {
    fail("the vision tower's sizes are impossible");
  }
  if (!within(config.width, max_tower_width) || config.width % hadamard_width != 0 ||
      !within(config.head_count, config.width) || config.width % config.head_count != 0 ||
      (config.head_size() != 64 && config.head_size() != 72)) {
    fail("a vision tower of width {} with {} heads is not supported", config.width, config.head_count);
  }
}

class Reader {
 public:
  Reader(TowerWeights& tower, const TowerTensorFinder& find) : tower_(tower), width_(tower.config.width), find_(find) {}

  TowerPart embedding() const {
    TowerPart part = {.output = patch_matrix(),
                      .positions = tensor("pos_embed.weight", position_side * position_side, width_)};
    part.output.bias = vector("patch_embed.proj.bias", width_);
    return part;
  }

  TowerPart attention(const std::string& block) const {
    TowerPart part = normed(TowerPart::Kind::attention, block + "norm1");
    // A quantized tower has the fused matrix too, unquantized.
    if (find_(block + "attn.q_proj.weight", width_, width_)) {
      for (const char* name : {"attn.q_proj", "attn.k_proj", "attn.v_proj"}) {
        part.inputs.push_back(linear(block + name, width_, width_));
      }
    } else {
      part.inputs = thirds(linear(block + "attn.qkv", 3 * width_, width_));
    }
    part.output = linear(block + "attn.proj", width_, width_);
    return part;
  }

  TowerPart perceptron(TowerPart::Kind kind, const std::string& norm, const std::string& scope, int inner,
                       int outputs) const {
    TowerPart part = normed(kind, norm);
    part.inputs = {linear(scope + "linear_fc1", inner, width_ * part.row_patches())};
    part.output = linear(scope + "linear_fc2", outputs, inner);
    return part;
  }

 private:
  Matrix tensor(const std::string& name, int outputs, int inputs) const {
    std::optional<Matrix> found = find_(name, outputs, inputs);
    if (!found) fail("the vision tower's tensor {} is missing", name);
    return *std::move(found);
  }

  std::vector<float> vector(const std::string& name, int size) const {
    std::vector<float> values = decode_matrix(tensor(name, 1, size));
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      fail("the vision tower's tensor {} is damaged", name);
    }
    return values;
  }

  Matrix linear(const std::string& stem, int outputs, int inputs) const {
    Matrix matrix = tensor(stem + ".weight", outputs, inputs);
    matrix.bias = vector(stem + ".bias", outputs);
    return matrix;
  }

  TowerPart normed(TowerPart::Kind kind, const std::string& stem) const {
    return {kind, vector(stem + ".weight", width_), vector(stem + ".bias", width_)};
  }

  std::vector<Matrix> thirds(const Matrix& fused) const {
    if (fused.type == TensorType::exl3) fail("the vision tower's {} is quantized as one matrix", fused.name);
    std::vector<Matrix> matrices(3, fused);
    for (size_t index = 0; index < 3; ++index) {
      Matrix& matrix = matrices[index];
      const std::span<const float> bias = std::span(fused.bias).subspan(index * width_, width_);
      matrix.outputs = width_;
      matrix.bytes = fused.bytes.subspan(index * matrix.byte_count(), matrix.byte_count());
      matrix.bias.assign(bias.begin(), bias.end());
    }
    return matrices;
  }

  // A still picture fills both frames, so their weights are summed.
  Matrix patch_matrix() const {
    constexpr size_t area = size_t{patch_side} * patch_side;
    const std::optional<Matrix> second = find_(second_frame_name, width_, patch_values);
    const size_t frames = second ? 1 : 2;
    const auto sums = std::make_shared<std::vector<float>>(static_cast<size_t>(width_) * patch_values);
    const auto add = [&](const Matrix& matrix) {
      const std::vector<float> weights = decode_matrix(matrix);
      for (size_t plane = 0; plane < weights.size() / area; ++plane) {
        float* first = &(*sums)[plane / frames / 3 * patch_values + plane / frames % 3];
        for (size_t pixel = 0; pixel < area; ++pixel) first[3 * pixel] += weights[plane * area + pixel];
      }
    };
    add(tensor("patch_embed.proj.weight", width_, static_cast<int>(frames) * patch_values));
    if (second) add(*second);
    tower_.storage.push_back(sums);
    return {.name = "patch_embed", .outputs = width_, .inputs = patch_values, .bytes = std::as_bytes(std::span(*sums))};
  }

  TowerWeights& tower_;
  int width_;
  const TowerTensorFinder& find_;
};

}  // namespace

std::unique_ptr<TowerWeights> read_tower(const TowerConfig& config, const TowerTensorFinder& find) {
  check(config);
  auto tower = std::make_unique<TowerWeights>(config);
  const Reader reader(*tower, find);
  tower->parts.push_back(reader.embedding());
  for (int layer = 0; layer < config.depth; ++layer) {
    const std::string block = fmt::format("blocks.{}.", layer);
    tower->parts.push_back(reader.attention(block));
    tower->parts.push_back(reader.perceptron(TowerPart::Kind::feed_forward, block + "norm2", block + "mlp.",
                                             config.feed_forward_size, config.width));
  }
  tower->parts.push_back(reader.perceptron(TowerPart::Kind::merger, "merger.norm", "merger.",
                                           cell_patches * config.width, config.output_size));
  return tower;
}

}  // namespace pergola
