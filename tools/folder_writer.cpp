#include "folder_writer.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/file.h"
#include "formats/blocks.h"
#include "formats/names.h"
#include "formats/safetensors.h"
#include "formats/scalars.h"
#include "formats/trellis.h"

namespace pergola {
namespace {

using Json = nlohmann::json;

void add_scales(SafetensorsWriter& writer, const std::string& name, const std::vector<float>& scales) {
  std::vector<uint16_t> halves;
  for (const float scale : scales) halves.push_back(narrow_f16(scale));
  writer.add(name, "F16", {halves.size()}, std::as_bytes(std::span(halves)));
}

void add_matrix(SafetensorsWriter& writer, const std::string& stem, Matrix matrix) {
  std::string name = stem + ".weight";
  std::string dtype(tensor_type_name(matrix.type));
  std::vector<uint64_t> shape = {static_cast<uint64_t>(matrix.outputs), static_cast<uint64_t>(matrix.inputs)};
  if (matrix.type == TensorType::exl3) {
    name = stem + ".trellis";
    dtype = "I16";
    shape = {matrix.input_scales.size() / trellis_tile_side, matrix.output_scales.size() / trellis_tile_side,
             static_cast<uint64_t>(trellis_tile_bytes(matrix.half_bits)) / 2};
    add_scales(writer, stem + ".suh", std::exchange(matrix.input_scales, {}));
    add_scales(writer, stem + ".svh", std::exchange(matrix.output_scales, {}));
    if (matrix.codebook != Codebook::three_instruction) {
      const uint32_t marker = codebook_hash(matrix.codebook).multiplier;
      writer.add(stem + "." + std::string(codebook_name(matrix.codebook)), "I32", {},
                 std::as_bytes(std::span(&marker, 1)));
    }
  } else if (block_geometry(matrix.type).weights != 1) {
    fail("{} weights need an output whose name ends in .gguf", dtype);
  }
  writer.add(name, dtype, shape,
             [matrix](size_t offset, std::span<std::byte> piece) { read_bytes(matrix, offset, piece); });
}

void add_vector(SafetensorsWriter& writer, const std::string& stem, const TensorSpec& spec, std::vector<float> values) {
  for (float& value : values) {
    if (spec.role == TensorRole::norm) value -= 1;
    if (spec.role == TensorRole::decay) value = std::log(-value);
  }
  std::vector<uint64_t> shape = {values.size()};
  if (spec.role == TensorRole::convolution) shape = {values.size() / 4, 1, 4};
  writer.add(stem + folder_tensor_suffix(spec), "F32", shape, std::as_bytes(std::span(values)));
}

Json config_json(const ModelConfig& config, bool tied) {
  const AttentionConfig& attention = config.attention;
  const bool has_experts = config.experts.count > 0;
  Json json = {{"architectures", {has_experts ? "Qwen3_5MoeForCausalLM" : "Qwen3_5ForCausalLM"}},
               {"model_type", has_experts ? "qwen3_5_moe_text" : "qwen3_5_text"},
               {"vocab_size", config.vocabulary_size},
               {"hidden_size", config.hidden_size},
               {"max_position_embeddings", config.max_context},
               {"rms_norm_eps", config.norm_epsilon},
               {"num_hidden_layers", config.layers.size()},
               {"num_attention_heads", attention.head_count},
               {"num_key_value_heads", attention.kv_head_count},
               {"head_dim", attention.head_size},
               {"linear_num_key_heads", config.delta.key_head_count},
               {"linear_num_value_heads", config.delta.value_head_count},
               {"mtp_num_hidden_layers", 1},
               {"tie_word_embeddings", tied}};
  json["rope_parameters"] = {{"rope_type", "default"},
                             {"rope_theta", attention.rotary.base},
                             {"partial_rotary_factor", 1.0 * attention.rotary.dimensions / attention.head_size}};
  for (const Mixer mixer : config.layers) {
    json["layer_types"].push_back(mixer == Mixer::attention ? "full_attention" : "linear_attention");
  }
  if (has_experts) {
    json["num_experts"] = config.experts.count;
    json["num_experts_per_tok"] = config.experts.chosen;
    json["moe_intermediate_size"] = config.experts.width;
    json["shared_expert_intermediate_size"] = config.experts.shared_width;
  } else {
    json["intermediate_size"] = config.feed_forward_size;
  }
  return json;
}

Json tokenizer_json(const Vocabulary& vocabulary) {
  Json json = Json::parse(R"json({"version": "1.0", "normalizer": {"type": "NFC"},
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
      {"type": "Split", "behavior": "Isolated", "invert": false, "pattern": {"Regex":
        "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"}},
      {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false}]},
    "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false},
    "model": {"type": "BPE"}})json");
  Json& tokens = json["model"]["vocab"];
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) tokens[vocabulary.tokens[id]] = id;
  json["model"]["merges"] = vocabulary.merges;
  for (const AddedToken& token : vocabulary.added) {
    Json entry = {{"id", token.id}, {"content", token.text}, {"special", token.special}};
    for (const char* key : {"single_word", "lstrip", "rstrip", "normalized"}) entry[key] = false;
    json["added_tokens"].push_back(entry);
  }
  return json;
}

void write_text_assets(const TextAssets& assets, const std::filesystem::path& folder) {
  Json generation = {{"eos_token_id", assets.stop_tokens}};
  if (assets.sampling.temperature) generation["temperature"] = *assets.sampling.temperature;
  if (assets.sampling.top_p) generation["top_p"] = *assets.sampling.top_p;
  if (assets.sampling.top_k) generation["top_k"] = *assets.sampling.top_k;
  replace_file(folder / "generation_config.json", generation.dump(2));
  replace_file(folder / "tokenizer.json", tokenizer_json(assets.vocabulary).dump());
  replace_file(folder / "tokenizer_config.json", Json{{"eos_token", assets.eos_token}}.dump(2));
  replace_file(folder / "chat_template.jinja", assets.chat_template);
}

}  // namespace

void write_folder(const Checkpoint& checkpoint, const std::filesystem::path& folder) {
  const bool tied = checkpoint.matrix("lm_head").name != "lm_head";
  SafetensorsWriter writer;
  const TensorVisitor add = [&](const TensorSpec& spec) {
    const std::string stem = folder_tensor_stem(spec, "model.language_model.");
    if (!is_matrix(spec.role)) {
      add_vector(writer, stem, spec, checkpoint.vector(spec.name()));
    } else if (spec.role != TensorRole::head || !tied) {
      add_matrix(writer, stem, checkpoint.matrix(spec.name()));
    }
  };
  visit_trunk_tensors(checkpoint.config(), add);
  if (checkpoint.contains("mtp.fc")) visit_mtp_tensors(checkpoint.config(), add);

  std::filesystem::create_directories(folder);
  writer.write(folder / "model.safetensors", {{"format", "pt"}});
  write_text_assets(checkpoint.read_text_assets(), folder);
  replace_file(folder / "config.json", config_json(checkpoint.config(), tied).dump(2));
}

}  // namespace pergola
