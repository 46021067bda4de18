#include "model/weights.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <numbers>
#include <string>
#include <utility>

#include "backend/tower_device.h"
#include "model/low_bit_store.h"
#include "model/shards/shard_view.h"

namespace pergola {
namespace {

// The tensors under one prefix.
class Reader {
 public:
  Reader(WeightStore& store, ShardView& tensors, std::string prefix)
      : store_(store), tensors_(tensors), prefix_(std::move(prefix)) {}

  Reader under(const std::string& name) const { return {store_, tensors_, prefix_ + name + "."}; }
  WeightStore& store() const { return store_; }
  bool contains(const std::string& name) const { return tensors_.contains(prefix_ + name); }
  Matrix matrix(const std::string& name) const { return tensors_.matrix(prefix_ + name); }
  const float* vector(const std::string& name) const { return store_.add(tensors_.vector(prefix_ + name)); }

  const Projection* projection(std::initializer_list<const char*> names) const {
    std::vector<Matrix> matrices;
    for (const char* name : names) matrices.push_back(matrix(name));
    return store_.add(matrices);
  }

 private:
  WeightStore& store_;
  ShardView& tensors_;
  std::string prefix_;
};

void read_attention(const Reader& reader, const AttentionConfig& config, MixerBlock& block) {
  block.input = reader.projection({"q_proj", "k_proj", "v_proj"});
  block.output = reader.projection({"o_proj"});
  block.attention.config = config;
  block.attention.rotary_frequencies = reader.store().add(rotary_frequencies(config.rotary));
  block.attention.rotary_gain = rotary_gain(config.rotary);
  if (reader.contains("q_norm")) {
    block.attention.query_norm = reader.vector("q_norm");
    block.attention.key_norm = reader.vector("k_norm");
  }
}

void read_delta(const Reader& reader, const DeltaConfig& config, MixerBlock& block) {
  block.input = reader.projection({"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"});
  block.output = reader.projection({"out_proj"});
  block.delta = {.config = config,
                 .convolution = reader.vector("conv1d"),
                 .decay = reader.vector("decay"),
                 .time_bias = reader.vector("dt_bias"),
                 .norm = reader.vector("norm")};
}

const Experts* read_experts(const Reader& reader, int count, bool cached) {
  ExpertMatrices matrices{
      .router = reader.matrix("gate"), .shared_gate = reader.matrix("shared_expert_gate"), .cached = cached};
  for (int index = 0; index <= count; ++index) {
    const Reader expert = reader.under(index < count ? "experts." + std::to_string(index) : "shared_expert");
    matrices.gates.push_back(expert.matrix("gate_proj"));
    matrices.ups.push_back(expert.matrix("up_proj"));
    matrices.downs.push_back(expert.matrix("down_proj"));
  }
  return reader.store().add(matrices);
}

MixerBlock read_mixer(const Reader& layer, const ModelConfig& config, Mixer kind) {
  MixerBlock block{.kind = kind, .norm = layer.vector("input_layernorm")};
  if (kind == Mixer::attention) {
    read_attention(layer.under("self_attn"), config.attention, block);
  } else {
    read_delta(layer.under("linear_attn"), config.delta, block);
  }
  return block;
}

FeedForwardBlock read_feed_forward(const Reader& layer, const ModelConfig& config, bool caches_experts = false) {
  FeedForwardBlock block{.norm = layer.vector("post_attention_layernorm")};
  const Reader reader = layer.under("mlp");
  if (config.experts.count > 0) {
    block.experts = read_experts(reader, config.experts.count, caches_experts);
  } else {
    block.gate_up = reader.projection({"gate_proj", "up_proj"});
    block.down = reader.projection({"down_proj"});
  }
  return block;
}

Reader trunk_layer(WeightStore& store, ShardView& tensors, int layer) {
  return {store, tensors, "layers." + std::to_string(layer) + "."};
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
    cost_.caching = caching_cost(kind_, matrices);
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

  bool reads_bytes() const override { return false; }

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

MixerBlock load_mixer(WeightStore& store, const ModelFiles& files, int layer, const std::optional<Shard>& shard) {
  const Mixer kind = files.trunk->config().layers[layer];
  if (shard && !shard->has_heads_of(kind)) return {.kind = kind};
  ShardView tensors(*files.trunk, shard, store.reads_bytes());
  return read_mixer(trunk_layer(store, tensors, layer), tensors.config(), kind);
}

FeedForwardBlock load_feed_forward(WeightStore& store, const ModelFiles& files, int layer,
                                   const std::optional<Shard>& shard, bool caches_experts) {
  ShardView tensors(*files.trunk, shard, store.reads_bytes());
  return read_feed_forward(trunk_layer(store, tensors, layer), tensors.config(), caches_experts);
}

Head load_head(WeightStore& store, const ModelFiles& files) {
  ShardView tensors(*files.trunk);
  const Reader reader(store, tensors, "");
  return {.norm = reader.vector("norm"), .projection = reader.projection({"lm_head"})};
}

DraftHead load_draft_head(WeightStore& store, const ModelFiles& files) {
  const ModelConfig& config = files.trunk->config();
  LowBitStore low_bit_store(store);
  const Matrix typical =
      files.trunk->matrix(config.experts.count > 0 ? "layers.0.mlp.experts.0.up_proj" : "layers.0.mlp.up_proj");
  ShardView tensors(*files.draft);
  const Reader reader(has_many_bits(typical) ? store : low_bit_store, tensors, "mtp.");
  return {.embedding_norm = reader.vector("pre_fc_norm_embedding"),
          .state_norm = reader.vector("pre_fc_norm_hidden"),
          .join = reader.projection({"fc"}),
          .mixer = read_mixer(reader.under("layers.0"), config, Mixer::attention),
          .feed_forward = read_feed_forward(reader.under("layers.0"), config),
          .norm = reader.vector("norm")};
}

WeightCost& WeightCost::operator+=(const WeightCost& other) {
  bytes += other.bytes;
  read_bytes += other.read_bytes;
  multiplications += other.multiplications;
  caching.saved_bytes += other.caching.saved_bytes;
  caching.expert_bytes += other.caching.expert_bytes;
  return *this;
}

size_t measure_tower(const ModelFiles& files, DeviceKind kind) {
  return files.tower ? tower_bytes(kind, *files.tower, files.picture_tokens) : 0;
}

ModelCost measure_weights(const ModelFiles& files, DeviceKind kind, const std::optional<Shard>& shard) {
  const ModelConfig& config = files.trunk->config();
  WeightCounter counter(kind, config.experts.chosen);
  ModelCost cost = {.tower_bytes = measure_tower(files, kind)};
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    load_mixer(counter, files, index, shard);
    cost.mixers.push_back(counter.take());
    load_feed_forward(counter, files, index, shard);
    cost.feed_forwards.push_back(counter.take());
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
