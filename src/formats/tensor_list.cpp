#include "formats/tensor_list.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace pergola {
namespace {

using enum TensorRole;

constexpr int delta_head_size = 128;
constexpr int longest_context = 1 << 30;

void visit_layer(const ModelConfig& config, const std::string& scope, int layer, Mixer mixer,
                 const TensorVisitor& visit) {
  const int hidden = config.hidden_size;
  const auto add = [&](std::string leaf, TensorRole role, int outputs, int inputs, int expert = -1) {
    visit({scope, std::move(leaf), role, outputs, inputs, layer, expert});
  };
  const auto add_feed_forward = [&](const std::string& prefix, int width, int expert = -1) {
    add(prefix + "gate_proj", projection, width, hidden, expert);
    add(prefix + "up_proj", projection, width, hidden, expert);
    add(prefix + "down_proj", projection, hidden, width, expert);
  };

  add("input_layernorm", norm, 1, hidden);
  if (mixer == Mixer::attention) {
    const AttentionConfig& attention = config.attention;
    const int width = attention.head_count * attention.head_size;
    add("self_attn.q_proj", projection, attention.gated ? 2 * width : width, hidden);
    add("self_attn.k_proj", projection, attention.kv_head_count * attention.head_size, hidden);
    add("self_attn.v_proj", projection, attention.kv_head_count * attention.head_size, hidden);
    add("self_attn.o_proj", projection, hidden, width);
    if (attention.gated) {
      add("self_attn.q_norm", norm, 1, attention.head_size);
      add("self_attn.k_norm", norm, 1, attention.head_size);
    }
  } else {
    const int heads = config.delta.value_head_count;
    const int channels = (2 * config.delta.key_head_count + heads) * delta_head_size;
    add("linear_attn.in_proj_qkv", projection, channels, hidden);
    add("linear_attn.in_proj_z", projection, heads * delta_head_size, hidden);
    add("linear_attn.in_proj_a", head_gate, heads, hidden);
    add("linear_attn.in_proj_b", head_gate, heads, hidden);
    add("linear_attn.conv1d", convolution, channels, 4);
    add("linear_attn.decay", decay, 1, heads);
    add("linear_attn.dt_bias", step_bias, 1, heads);
    add("linear_attn.norm", plain_norm, 1, delta_head_size);
    add("linear_attn.out_proj", projection, hidden, heads * delta_head_size);
  }

  add("post_attention_layernorm", norm, 1, hidden);
  if (config.experts.count == 0) {
    add_feed_forward("mlp.", config.feed_forward_size);
    return;
  }
  add("mlp.gate", router, config.experts.count, hidden);
  add("mlp.shared_expert_gate", router, 1, hidden);
  add_feed_forward("mlp.shared_expert.", config.experts.shared_width);
  for (int expert = 0; expert < config.experts.count; ++expert) {
    add_feed_forward("mlp.experts.", config.experts.width, expert);
  }
}

void check_range(std::string_view what, int value, int most) {
  if (value < 1 || value > most) fail("{} is {}, but must be from 1 to {}", what, value, most);
}

}  // namespace

std::string TensorSpec::name() const {
  if (expert < 0) return scope + leaf;
  return scope + "mlp.experts." + std::to_string(expert) + leaf.substr(leaf.rfind('.'));
}

void visit_trunk_tensors(const ModelConfig& config, const TensorVisitor& visit) {
  visit({"", "embed_tokens", embedding, config.vocabulary_size, config.hidden_size});
  for (int layer = 0; layer < std::ssize(config.layers); ++layer) {
    visit_layer(config, "layers." + std::to_string(layer) + ".", layer, config.layers[layer], visit);
  }
  visit({"", "norm", norm, 1, config.hidden_size});
  visit({"", "lm_head", head, config.vocabulary_size, config.hidden_size});
}

void visit_mtp_tensors(const ModelConfig& config, const TensorVisitor& visit) {
  const auto layer = static_cast<int>(config.layers.size());
  visit({"", "mtp.fc", projection, config.hidden_size, 2 * config.hidden_size, layer});
  for (const char* leaf : {"mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"}) {
    visit({"", leaf, norm, 1, config.hidden_size, layer});
  }
  visit_layer(config, "mtp.layers.0.", layer, Mixer::attention, visit);
}

void check_config(const ModelConfig& config) {
  constexpr int widest = 1 << 18;
  check_range("the vocabulary size", config.vocabulary_size, 1 << 22);
  check_range("the hidden size", config.hidden_size, widest);
  check_range("the context length", config.max_context, longest_context);
  if (!(config.norm_epsilon > 0 && config.norm_epsilon < 1)) fail("the norms' epsilon is {}", config.norm_epsilon);

  const AttentionConfig& attention = config.attention;
  check_range("the attention head count", attention.head_count, 1024);
  check_range("the key-value head count", attention.kv_head_count, attention.head_count);
  if (attention.head_count % attention.kv_head_count != 0) {
    fail("{} attention heads cannot share {} key-value heads evenly", attention.head_count, attention.kv_head_count);
  }
  if (attention.head_size != 64 && attention.head_size != 128 && attention.head_size != 256) {
    fail("attention heads of size {} are not supported, only of 64, 128 or 256", attention.head_size);
  }
  check_range("the number of rotary dimensions", attention.rotary.dimensions, attention.head_size);
  if (attention.rotary.dimensions % 2 != 0) fail("the number of rotary dimensions is odd");
  if (!std::isfinite(attention.rotary.base) || attention.rotary.base <= 1) {
    fail("the rotary base is {}", attention.rotary.base);
  }

  if (std::ranges::count(config.layers, Mixer::delta) > 0) {
    const DeltaConfig& delta = config.delta;
    check_range("the DeltaNet value head count", delta.value_head_count, 1024);
    check_range("the DeltaNet key head count", delta.key_head_count, delta.value_head_count);
    if (delta.value_head_count % delta.key_head_count != 0) {
      fail("{} DeltaNet value heads cannot share {} key heads evenly", delta.value_head_count, delta.key_head_count);
    }
  }

  if (config.experts.count == 0) {
    check_range("the feed-forward size", config.feed_forward_size, widest);
  } else {
    check_range("the expert count", config.experts.count, 4096);
    check_range("the number of experts per token", config.experts.chosen, config.experts.count);
    check_range("the experts' width", config.experts.width, widest);
    check_range("the shared expert's width", config.experts.shared_width, widest);
  }
}

std::vector<Mixer> interleave_mixers(int layer_count, int interval) {
  constexpr int most_layers = 1024;
  check_range("the layer count", layer_count, most_layers);
  check_range("the interval between attention layers", interval, most_layers);
  std::vector<Mixer> layers(layer_count, Mixer::delta);
  for (int layer = interval - 1; layer < layer_count; layer += interval) layers[layer] = Mixer::attention;
  return layers;
}

void apply_yarn(ModelConfig& config, double factor, int original_context) {
  check_range("YaRN's original context length", original_context, longest_context);
  if (!(factor >= 1 && factor * original_context <= longest_context)) fail("the YaRN factor is {}", factor);
  config.attention.rotary.yarn_factor = factor;
  config.attention.rotary.yarn_original_context = original_context;
  config.max_context = std::max(config.max_context, static_cast<int>(factor * original_context));
}

}  // namespace pergola
