#include "model/weights.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <numbers>
#include <string>
#include <utility>

#include "backend/footprint.h"

namespace pergola {
namespace {

// The tensors under one prefix.
class Reader {
 public:
  Reader(WeightStore& store, const Checkpoint& checkpoint, std::string prefix)
      : store_(store), checkpoint_(checkpoint), prefix_(std::move(prefix)) {}

  Reader under(const std::string& name) const { return {store_, checkpoint_, prefix_ + name + "."}; }
  WeightStore& store() const { return store_; }
  bool contains(const std::string& name) const { return checkpoint_.contains(prefix_ + name); }
  Matrix matrix(const std::string& name) const { return checkpoint_.matrix(prefix_ + name); }
  const float* vector(const std::string& name) const { return store_.add(checkpoint_.vector(prefix_ + name)); }

  const Projection* projection(std::initializer_list<const char*> names) const {
    std::vector<Matrix> matrices;
    for (const char* name : names) matrices.push_back(matrix(name));
    return store_.add(matrices);
  }

 private:
  WeightStore& store_;
  const Checkpoint& checkpoint_;
  std::string prefix_;
};

void read_attention(const Reader& reader, const AttentionConfig& config, Layer& layer) {
  layer.mixer_input = reader.projection({"q_proj", "k_proj", "v_proj"});
  layer.mixer_output = reader.projection({"o_proj"});
  layer.attention.config = config;
  layer.attention.rotary_frequencies = reader.store().add(rotary_frequencies(config.rotary));
  layer.attention.rotary_gain = rotary_gain(config.rotary);
  if (reader.contains("q_norm")) {
    layer.attention.query_norm = reader.vector("q_norm");
    layer.attention.key_norm = reader.vector("k_norm");
  }
}

void read_delta(const Reader& reader, const DeltaConfig& config, Layer& layer) {
  layer.mixer_input = reader.projection({"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"});
  layer.mixer_output = reader.projection({"out_proj"});
  layer.delta = {.config = config,
                 .convolution = reader.vector("conv1d"),
                 .decay = reader.vector("decay"),
                 .time_bias = reader.vector("dt_bias"),
                 .norm = reader.vector("norm")};
}

const Experts* read_experts(const Reader& reader, int count) {
  ExpertMatrices matrices{.router = reader.matrix("gate"), .shared_gate = reader.matrix("shared_expert_gate")};
  for (int index = 0; index <= count; ++index) {
    const Reader expert = reader.under(index < count ? "experts." + std::to_string(index) : "shared_expert");
    matrices.gates.push_back(expert.matrix("gate_proj"));
    matrices.ups.push_back(expert.matrix("up_proj"));
    matrices.downs.push_back(expert.matrix("down_proj"));
  }
  return reader.store().add(matrices);
}

Layer read_layer(const Reader& reader, const ModelConfig& config, Mixer mixer) {
  Layer layer{.mixer = mixer, .mixer_norm = reader.vector("input_layernorm")};
  if (mixer == Mixer::attention) {
    read_attention(reader.under("self_attn"), config.attention, layer);
  } else {
    read_delta(reader.under("linear_attn"), config.delta, layer);
  }
  layer.feed_forward_norm = reader.vector("post_attention_layernorm");
  const Reader feed_forward = reader.under("mlp");
  if (config.experts.count > 0) {
    layer.experts = read_experts(feed_forward, config.experts.count);
  } else {
    layer.gate_up = feed_forward.projection({"gate_proj", "up_proj"});
    layer.down = feed_forward.projection({"down_proj"});
  }
  return layer;
}

class WeightCounter final : public WeightStore {
 public:
  WeightCounter(DeviceKind kind, int chosen_experts) : kind_(kind), chosen_experts_(chosen_experts) {}

  const Projection* add(std::span<const Matrix> matrices) override {
    cost_.bytes += footprint(kind_, matrices);
    for (const Matrix& matrix : matrices) read(matrix, 1);
    return nullptr;
  }

  const Experts* add(const ExpertMatrices& matrices) override {
    cost_.bytes += footprint(kind_, matrices);
    read(matrices.router, 1);
    for (const auto* list : {&matrices.gates, &matrices.ups, &matrices.downs}) {
      read(list->front(), chosen_experts_);
      read(list->back(), 1);
    }
    return nullptr;
  }

  const float* add(std::span<const float> values) override {
    cost_.bytes += round_up(values.size_bytes(), allocation_alignment);
    return nullptr;
  }

  WeightCost take() { return std::exchange(cost_, {}); }

 private:
  void read(const Matrix& matrix, int times) {
    cost_.read_bytes += matrix.byte_count() * times;
    cost_.multiplications += static_cast<double>(matrix.outputs) * matrix.inputs * times;
  }

  DeviceKind kind_;
  int chosen_experts_;
  WeightCost cost_;
};

}  // namespace

const Projection* DeviceWeights::add(std::span<const Matrix> matrices) {
  return projections_.emplace_back(backend_.load(matrices)).get();
}

const Experts* DeviceWeights::add(const ExpertMatrices& matrices) {
  return experts_.emplace_back(backend_.load(matrices)).get();
}

const float* DeviceWeights::add(std::span<const float> values) {
  std::byte* memory = backend_.allocate(values.size_bytes());
  backend_.upload(memory, std::as_bytes(values));
  return reinterpret_cast<const float*>(memory);
}

Layer load_layer(WeightStore& store, const ModelFiles& files, int index) {
  const ModelConfig& config = files.trunk->config();
  return read_layer(Reader(store, *files.trunk, "layers." + std::to_string(index) + "."), config, config.layers[index]);
}

Head load_head(WeightStore& store, const ModelFiles& files) {
  const Reader reader(store, *files.trunk, "");
  return {.norm = reader.vector("norm"), .projection = reader.projection({"lm_head"})};
}

DraftHead load_draft_head(WeightStore& store, const ModelFiles& files) {
  const Reader reader(store, *files.draft, "mtp.");
  return {.embedding_norm = reader.vector("pre_fc_norm_embedding"),
          .state_norm = reader.vector("pre_fc_norm_hidden"),
          .join = reader.projection({"fc"}),
          .layer = read_layer(reader.under("layers.0"), files.trunk->config(), Mixer::attention),
          .norm = reader.vector("norm")};
}

WeightCost& WeightCost::operator+=(const WeightCost& other) {
  bytes += other.bytes;
  read_bytes += other.read_bytes;
  multiplications += other.multiplications;
  return *this;
}

WeightCost ModelCost::of_layers(int first, int count) const {
  WeightCost sum;
  for (const WeightCost& layer : std::span(layers).subspan(first, count)) sum += layer;
  return sum;
}

ModelCost measure_weights(const ModelFiles& files, DeviceKind kind) {
  const ModelConfig& config = files.trunk->config();
  WeightCounter counter(kind, config.experts.chosen);
  ModelCost cost;
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    load_layer(counter, files, index);
    cost.layers.push_back(counter.take());
  }
  load_head(counter, files);
  cost.head = counter.take();
  if (files.draft) load_draft_head(counter, files);
  cost.draft = counter.take();
  return cost;
}

std::vector<float> rotary_frequencies(const RotaryConfig& config) {
  // YaRN leaves alone the pairs that turn over 32 times in the original context, and stretches those that turn less
  // than once.
  const auto pair_that_turns = [&](double turns) {
    return config.dimensions * std::log(config.yarn_original_context / (turns * 2 * std::numbers::pi)) /
           (2 * std::log(config.base));
  };
  std::vector<float> frequencies(config.dimensions / 2);
  for (int pair = 0; pair < config.dimensions / 2; ++pair) {
    double frequency = std::pow(config.base, -2.0 * pair / config.dimensions);
    if (config.yarn_factor != 1) {
      const double low = std::max(std::floor(pair_that_turns(32)), 0.0);
      const double high = std::min(std::ceil(pair_that_turns(1)), config.dimensions - 1.0);
      const double ramp = std::clamp((pair - low) / std::max(high - low, 1e-3), 0.0, 1.0);
      frequency *= 1 - ramp + ramp / config.yarn_factor;
    }
    frequencies[pair] = static_cast<float>(frequency);
  }
  return frequencies;
}

float rotary_gain(const RotaryConfig& config) {
  return static_cast<float>(1 + 0.1 * std::log(std::max(config.yarn_factor, 1.0)));
}

}  // namespace pergola
