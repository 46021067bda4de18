#include "formats/synthetic.h"

#include <array>
#include <bit>
#include <charconv>
#include <cmath>

#include "core/strings.h"
#include "formats/blocks.h"
#include "formats/names.h"
#include "formats/stored_checkpoint.h"
#include "formats/tower.h"
#include "formats/trellis.h"

namespace pergola {
namespace {

struct Shape {
  std::string_view name;
  int hidden, layers, heads, kv_heads, value_heads, width, experts, chosen;
  bool tied;
  int key_heads = 16;
  int vocabulary = 248320;
};

constexpr std::array<Shape, 9> shapes = {{
    {"0.8b", 1024, 24, 8, 2, 16, 3584, 0, 0, true},
    {"2b", 2048, 24, 8, 2, 16, 6144, 0, 0, true},
    {"4b", 2560, 32, 16, 4, 32, 9216, 0, 0, true},
    {"9b", 4096, 32, 16, 4, 32, 12288, 0, 0, false},
    {"27b", 5120, 64, 24, 4, 48, 17408, 0, 0, false},
    {"35b-a3b", 2048, 40, 16, 2, 32, 512, 256, 8, false},
    {"122b-a10b", 3072, 48, 32, 2, 64, 1024, 256, 8, false},
    {"tiny", 256, 4, 4, 2, 4, 512, 0, 0, false, 2, 2048},
    {"tiny-moe", 256, 4, 4, 1, 6, 256, 8, 2, true, 2, 2048},
}};

struct Recipe {
  TensorType type = TensorType::exl3;
  TensorType head_type = TensorType::exl3;
  bool is_q4_k_m = false;
  double bits = 0;
  Codebook codebook = Codebook::mul1;

  bool is_gguf() const { return type != TensorType::exl3 && block_geometry(type).weights > 1; }
};

template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

// Cuts the text before the separator off `text`, and returns it.
std::string_view next_field(std::string_view& text, char separator) {
  const std::string_view field = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(field.size() + 1, text.size()));
  return field;
}

Recipe parse_recipe(std::string_view text) {
  if (text == "q4_k_m") return {TensorType::q4_k, TensorType::q6_k, true};
  if (text == "iq4_xs") return {TensorType::iq4_xs, TensorType::q6_k};
  if (const std::optional<TensorType> type = find_block_type(text)) return {*type, *type};
  if (next_field(text, '-') == "exl3") {
    const double bits = parse_number<double>(next_field(text, '-')).value_or(0);
    if (!(bits >= 1 && bits <= 8)) fail("the EXL3 rate must be from 1 to 8, as in exl3-4.0");
    for (const Codebook codebook : {Codebook::mul1, Codebook::mcg, Codebook::three_instruction}) {
      if (text.empty() || text == codebook_name(codebook)) return {.bits = bits, .codebook = codebook};
    }
  }
  fail("WEIGHTS must be exl3-RATE[-mcg|-3inst], q4_k_m, bf16, f16 or a GGUF type such as iq4_xs or q8_0");
}

// The RMS of a matrix's outputs when its inputs have an RMS of one. Sublayers add little to the residual stream, so it
// stays near one through 64 layers and rounding errors do not snowball; logits spread enough for sampling to matter.
float gain(const TensorSpec& spec) {
  if (spec.role == TensorRole::embedding || spec.role == TensorRole::head) return 2;
  const std::string& leaf = spec.leaf;
  return leaf.ends_with("down_proj") || leaf.ends_with("o_proj") || leaf.ends_with("out_proj") ? 0.125F : 1;
}

class SyntheticCheckpoint : public Checkpoint {
 public:
  SyntheticCheckpoint(const Shape& shape, std::string_view weights, int layer_count)
      : shape_(shape), weights_(weights), recipe_(parse_recipe(weights)) {
    config_ = {.vocabulary_size = shape.vocabulary,
               .hidden_size = shape.hidden,
               .feed_forward_size = shape.experts == 0 ? shape.width : 0,
               .max_context = 262144,
               .norm_epsilon = 1e-6F,
               .layers = interleave_mixers(layer_count, std::clamp(layer_count, 1, 4)),
               .attention = {shape.heads, shape.kv_heads, 256, true, {.dimensions = 64, .base = 1e7}},
               .delta = {shape.key_heads, shape.value_heads, recipe_.is_gguf()}};
    if (shape.experts > 0) config_.experts = {shape.experts, shape.chosen, shape.width, shape.width};
    const TensorVisitor add = [&](const TensorSpec& spec) { specs_.emplace(spec.name(), spec); };
    visit_trunk_tensors(config_, add);
    visit_mtp_tensors(config_, add);
  }

  const ModelConfig& config() const override { return config_; }
  bool contains(std::string_view name) const override { return specs_.contains(std::string(name)); }

  Matrix matrix(std::string_view name) const override {
    if (name == "lm_head" && is_tied()) name = "embed_tokens";
    const TensorSpec& spec = find(name);
    const uint64_t seed = seed_of(name);
    const float rms = gain(spec) / std::sqrt(static_cast<float>(spec.inputs));
    Matrix result{.name = std::string(name), .type = type_of(spec), .outputs = spec.outputs, .inputs = spec.inputs};
    if (result.type != TensorType::exl3) {
      result.synthetic = synthetic_blocks(result.type, rms, seed);
      return result;
    }
    result.synthetic = {seed, {255}, {0}};
    result.half_bits = half_bits_of(spec);
    result.codebook = recipe_.codebook;
    result.input_scales = random_scales(spec.inputs, recipe_.codebook == Codebook::mul1 ? rms : rms / 1.244F, seed + 1);
    result.output_scales = random_scales(spec.outputs, 1, seed + 2);
    return result;
  }

  std::vector<float> vector(std::string_view name) const override {
    const TensorSpec& spec = find(name);
    if (is_matrix(spec.role)) return decode_matrix(matrix(name));
    const uint64_t seed = seed_of(name);
    std::vector<float> values(static_cast<size_t>(spec.outputs) * spec.inputs);
    for (size_t index = 0; index < values.size(); ++index) {
      const uint64_t bits = random_bits(seed, index);
      const float draw = static_cast<float>(bits & 63) / 32 - 1;  // From -1 to 1, in steps that BF16 holds.
      float& value = values[index];
      if (spec.role == TensorRole::convolution) {
        value = draw;
      } else if (spec.role == TensorRole::decay) {
        value = -std::exp(3 * draw - 2);
      } else if (spec.role == TensorRole::step_bias) {
        value = draw - 2;
      } else {
        // Without signs in the last norm, a tied head would keep predicting the token that it was given.
        const bool flip = (name == "norm" || name == "mtp.norm") && (bits & 64) != 0;
        value = (flip ? -1.0F : 1.0F) + draw / 4;
      }
    }
    return values;
  }

  TextAssets read_text_assets() const override { return synthetic_text_assets(config_.vocabulary_size); }

  std::unique_ptr<TowerWeights> find_tower() const override {
    const int hidden = shape_.hidden;
    TowerConfig tower = {27, 1152, 16, 4304, hidden};
    if (shape_.name == "2b" || shape_.name == "4b") tower = {24, 1024, 16, 4096, hidden};
    if (shape_.name == "0.8b") tower = {12, 768, 12, 3072, hidden};
    if (shape_.name.starts_with("tiny")) tower = {2, 128, 2, 256, hidden};
    return synthetic_tower(tower, recipe_.type == TensorType::exl3);
  }

  std::string name() const override {
    const bool is_cut = std::ssize(config_.layers) != shape_.layers;
    return "synthetic-" + std::string(shape_.name) + (is_cut ? "-" + std::to_string(config_.layers.size()) + "L" : "");
  }
  std::string description() const override {
    return "synthetic " + (recipe_.type == TensorType::exl3 ? describe_exl3(recipe_.bits, recipe_.codebook) : weights_);
  }
  // Raise the version whenever the weights are made differently.
  std::string fingerprint() const override { return name() + "-" + weights_ + "-v1"; }

 private:
  const TensorSpec& find(std::string_view name) const {
    const auto found = specs_.find(std::string(name));
    if (found == specs_.end()) fail("{} has no tensor {}", this->name(), name);
    return found->second;
  }

  // EXL3's converter gives even a tied model a head of its own.
  bool is_tied() const { return shape_.tied && recipe_.type != TensorType::exl3; }

  TensorType type_of(const TensorSpec& spec) const {
    const bool is_exl3 = recipe_.type == TensorType::exl3;
    if (spec.role == TensorRole::head || (spec.role == TensorRole::embedding && is_tied())) return recipe_.head_type;
    if (spec.role == TensorRole::embedding && is_exl3) return TensorType::bf16;
    if ((spec.role == TensorRole::router || spec.role == TensorRole::head_gate) && is_exl3) return TensorType::f16;
    if (spec.role == TensorRole::router && recipe_.is_gguf()) return TensorType::f32;
    if (!is_matrix(spec.role)) fail("{} is a vector, not a matrix", spec.name());
    const bool is_sensitive =
        spec.leaf.ends_with("down_proj") || spec.leaf.ends_with("v_proj") || spec.leaf.ends_with("qkv");
    return recipe_.is_q4_k_m && is_sensitive && spec.layer % 2 == 1 ? TensorType::q6_k : recipe_.type;
  }

  // A rate between two rungs puts the outermost layers on the higher one, as converters do.
  int half_bits_of(const TensorSpec& spec) const {
    const auto layer_count = static_cast<int>(config_.layers.size());
    if (spec.role == TensorRole::head) return 12;
    if (spec.layer == layer_count) return 8;
    int low = static_cast<int>(2 * recipe_.bits);
    if (!is_trellis_rate(low, recipe_.codebook)) --low;
    const int high = is_trellis_rate(low + 1, recipe_.codebook) ? low + 1 : low + 2;
    const int rank = std::min(2 * spec.layer, 2 * (layer_count - spec.layer) - 1);
    return rank < std::lround((2 * recipe_.bits - low) / (high - low) * layer_count) ? high : low;
  }

  Shape shape_;
  std::string weights_;
  Recipe recipe_;
  ModelConfig config_;
  std::unordered_map<std::string, TensorSpec> specs_;
};

}  // namespace

uint64_t seed_of(std::string_view name) {
  uint64_t seed = 0;
  for (const char letter : name) seed = random_bits(seed, static_cast<uint8_t>(letter));
  return seed;
}

std::vector<float> random_scales(int size, float magnitude, uint64_t seed) {
  std::vector<float> scales(round_up(size, hadamard_width));
  for (size_t start = 0; start < scales.size(); start += 8) {
    const auto draws = std::bit_cast<std::array<uint8_t, 8>>(random_bits(seed, start));
    for (size_t index = 0; index < 8; ++index) {
      const float value = magnitude * (0.75F + static_cast<float>(draws[index] & 127) / 256);
      scales[start + index] = std::bit_cast<float>((std::bit_cast<int>(value) & ~0x1FFF) | (draws[index] & 128) << 24);
    }
  }
  return scales;
}

bool is_synthetic(std::string_view location) { return lower_case(location).starts_with("synthetic:"); }

std::unique_ptr<Checkpoint> open_synthetic(const std::string& location) {
  return reading(location, [&] {
    const std::string lower = lower_case(location);
    std::string_view rest = lower;
    next_field(rest, ':');
    const auto* shape = std::ranges::find(shapes, next_field(rest, ':'), &Shape::name);
    if (shape == shapes.end()) {
      fail("in synthetic:SHAPE:WEIGHTS, SHAPE must be 0.8b, 2b, 4b, 9b, 27b, 35b-a3b, 122b-a10b, tiny or tiny-moe");
    }
    const std::string_view weights = next_field(rest, ':');
    std::optional<int> layers = shape->layers;
    if (!rest.empty()) layers = next_field(rest, '=') == "layers" ? parse_number<int>(rest) : std::nullopt;
    if (!layers) fail("only layers=N may follow synthetic:SHAPE:WEIGHTS");
    return std::make_unique<SyntheticCheckpoint>(*shape, weights, *layers);
  });
}

}  // namespace pergola
