#include "gguf_writer.h"

#include <algorithm>

#include "core/error.h"
#include "core/file.h"
#include "formats/gguf_file.h"
#include "formats/names.h"

namespace pergola {
namespace {

constexpr size_t alignment = 32;

template <typename Value>
std::string encode(Value value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string encode(const std::string& text) { return encode(uint64_t{text.size()}) + text; }

template <typename Value>
std::string encode_list(GgufType type, const std::vector<Value>& list) {
  std::string bytes = encode(GgufType::array) + encode(type) + encode(uint64_t{list.size()});
  for (const Value& value : list) bytes += encode(value);
  return bytes;
}

size_t byte_count(const GgufContents::Tensor& tensor) {
  return tensor.slices.empty() ? 4 * tensor.floats.size() : tensor.slices.size() * tensor.slices[0].byte_count();
}

void add_config(GgufContents& contents, const ModelConfig& config, bool has_mtp) {
  const std::string architecture = config.experts.count > 0 ? "qwen35moe" : "qwen35";
  const std::string prefix = architecture + ".";
  const auto layer_count = static_cast<int>(config.layers.size());
  std::map<std::string, int> counts = {{"block_count", layer_count + (has_mtp ? 1 : 0)},
                                       {"nextn_predict_layers", has_mtp ? 1 : 0},
                                       {"context_length", config.max_context},
                                       {"embedding_length", config.hidden_size},
                                       {"attention.head_count", config.attention.head_count},
                                       {"attention.head_count_kv", config.attention.kv_head_count},
                                       {"attention.key_length", config.attention.head_size},
                                       {"attention.value_length", config.attention.head_size},
                                       {"rope.dimension_count", config.attention.rotary.dimensions},
                                       {"full_attention_interval", std::min(layer_count, 4)},
                                       {"ssm.conv_kernel", 4},
                                       {"ssm.state_size", 128},
                                       {"ssm.group_count", config.delta.key_head_count},
                                       {"ssm.time_step_rank", config.delta.value_head_count},
                                       {"ssm.inner_size", 128 * config.delta.value_head_count}};
  if (config.experts.count > 0) {
    counts.insert({{"expert_count", config.experts.count},
                   {"expert_used_count", config.experts.chosen},
                   {"expert_feed_forward_length", config.experts.width},
                   {"expert_shared_feed_forward_length", config.experts.shared_width}});
  } else {
    counts["feed_forward_length"] = config.feed_forward_size;
  }
  for (const auto& [key, count] : counts) contents.set_integer(prefix + key, count);
  contents.set_string("general.architecture", architecture);
  contents.set_number(prefix + "attention.layer_norm_rms_epsilon", config.norm_epsilon);
  contents.set_number(prefix + "rope.freq_base", config.attention.rotary.base);
  contents.set_integers(prefix + "rope.dimension_sections", {11, 11, 10, 0});
  contents.values[prefix + "ssm.v_head_reordered"] = encode(GgufType::boolean) + encode(config.delta.tiled_heads);
}

void add_text_assets(GgufContents& contents, const TextAssets& assets, size_t vocabulary_size) {
  std::vector<std::string> tokens = assets.vocabulary.tokens;
  std::vector<int> kinds(tokens.size(), static_cast<int>(GgufTokenKind::normal));
  for (const AddedToken& token : assets.vocabulary.added) {
    kinds[token.id] = static_cast<int>(token.special ? GgufTokenKind::control : GgufTokenKind::user_defined);
  }
  kinds.resize(vocabulary_size, static_cast<int>(GgufTokenKind::unused));
  while (tokens.size() < vocabulary_size) tokens.push_back("[PAD" + std::to_string(tokens.size()) + "]");
  std::vector<std::string> merges;
  for (const auto& [left, right] : assets.vocabulary.merges) merges.push_back(left + " " + right);

  contents.set_string("tokenizer.ggml.model", "gpt2");
  contents.set_string("tokenizer.ggml.pre", "qwen35");
  contents.set_strings("tokenizer.ggml.tokens", tokens);
  contents.set_integers("tokenizer.ggml.token_type", kinds);
  contents.set_strings("tokenizer.ggml.merges", merges);
  contents.set_integer("tokenizer.ggml.eos_token_id", assets.stop_tokens.at(0));
  contents.set_string("tokenizer.chat_template", assets.chat_template);
  if (assets.sampling.temperature) contents.set_number("general.sampling.temp", *assets.sampling.temperature);
  if (assets.sampling.top_p) contents.set_number("general.sampling.top_p", *assets.sampling.top_p);
  if (assets.sampling.top_k) contents.set_integer("general.sampling.top_k", *assets.sampling.top_k);
}

}  // namespace

void GgufContents::set_integer(const std::string& key, int value) {
  values[key] = encode(GgufType::u32) + encode(value);
}

void GgufContents::set_number(const std::string& key, double value) {
  values[key] = encode(GgufType::f32) + encode(static_cast<float>(value));
}

void GgufContents::set_string(const std::string& key, const std::string& value) {
  values[key] = encode(GgufType::string) + encode(value);
}

void GgufContents::set_integers(const std::string& key, const std::vector<int>& list) {
  values[key] = encode_list(GgufType::i32, list);
}

void GgufContents::set_strings(const std::string& key, const std::vector<std::string>& list) {
  values[key] = encode_list(GgufType::string, list);
}

void GgufContents::write(const std::filesystem::path& path) const {
  std::string header =
      "GGUF" + encode(uint32_t{3}) + encode(uint64_t{tensors.size()}) + encode(uint64_t{values.size()});
  for (const auto& [key, value] : values) header += encode(key) + value;
  uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    header += encode(name) + encode(static_cast<uint32_t>(tensor.shape.size()));
    for (const uint64_t extent : tensor.shape) header += encode(extent);
    header += encode(static_cast<uint32_t>(tensor.slices.empty() ? TensorType::f32 : tensor.slices[0].type));
    header += encode(offset);
    offset += round_up(byte_count(tensor), alignment);
  }
  header.resize(round_up(header.size(), alignment));

  replace_file(path, [&](File& file) {
    file.write(header);
    for (const auto& [name, tensor] : tensors) {
      file.write(std::as_bytes(std::span(tensor.floats)));
      for (const Matrix& slice : tensor.slices) {
        file.write_pieces(slice.byte_count(),
                          [&](size_t start, std::span<std::byte> piece) { read_bytes(slice, start, piece); });
      }
      file.write(std::string(round_up(byte_count(tensor), alignment) - byte_count(tensor), '\0'));
    }
  });
}

GgufContents to_gguf(const Checkpoint& checkpoint) {
  const ModelConfig& config = checkpoint.config();
  GgufContents contents;
  const TensorVisitor add = [&](const TensorSpec& spec) {
    if (spec.role == TensorRole::head && checkpoint.matrix("lm_head").name != "lm_head") return;
    GgufContents::Tensor& tensor = contents.tensors[gguf_tensor_name(spec, false)];
    tensor.shape = {static_cast<uint64_t>(spec.inputs)};
    if (spec.outputs > 1) tensor.shape.push_back(spec.outputs);
    if (spec.expert >= 0) tensor.shape.push_back(config.experts.count);
    if (!is_matrix(spec.role)) {
      tensor.floats = checkpoint.vector(spec.name());
    } else if (block_geometry(tensor.slices.emplace_back(checkpoint.matrix(spec.name())).type).weights == 0) {
      fail("EXL3 weights need a folder, not a GGUF file");
    }
  };
  visit_trunk_tensors(config, add);
  if (checkpoint.contains("mtp.fc")) visit_mtp_tensors(config, add);
  contents.set_string("general.name", checkpoint.name());
  add_config(contents, config, checkpoint.contains("mtp.fc"));
  add_text_assets(contents, checkpoint.read_text_assets(), config.vocabulary_size);
  return contents;
}

}  // namespace pergola
