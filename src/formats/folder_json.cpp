#include "formats/folder_json.h"

#include <charconv>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>

#include "core/strings.h"
#include "formats/stored_checkpoint.h"

namespace pergola {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

// Null where there is no such member.
const Json& member(const Json& object, const char* key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

const Json& either(const Json& first, const Json& second) { return first.is_null() ? second : first; }

template <typename Value>
Value convert(const Json& value, std::string_view what) {
  if constexpr (std::is_same_v<Value, std::string>) {
    if (!value.is_string()) fail("\"{}\" must be a string", what);
  } else if constexpr (std::is_same_v<Value, bool>) {
    if (!value.is_boolean()) fail("\"{}\" must be true or false", what);
  } else if (!value.is_number() || std::abs(value.get<double>()) > std::numeric_limits<Value>::max() ||
             (std::is_integral_v<Value> && std::trunc(value.get<double>()) != value.get<double>())) {
    fail("\"{}\" must be a {}number in range", what, std::is_integral_v<Value> ? "whole " : "");
  }
  return value.get<Value>();
}

template <typename Value>
std::optional<Value> optional(const Json& object, const char* key) {
  const Json& value = member(object, key);
  return value.is_null() ? std::nullopt : std::optional(convert<Value>(value, key));
}

template <typename Value>
Value required(const Json& object, const char* key) {
  std::optional<Value> value = optional<Value>(object, key);
  if (!value) fail("\"{}\" is missing", key);
  return *std::move(value);
}

// Refuses any value but the one that the engine implements.
template <typename Value>
void expect(const Json& object, const char* key, const Value& supported) {
  const Value value = optional<Value>(object, key).value_or(supported);
  if (value != supported) fail("\"{}\": {} is not supported", key, value);
}

template <typename Read>
auto read_json(const MappedFile& file, const Read& read) {
  return reading(file.path(), [&] {
    refuse_placeholder(file);
    try {
      return read(Json::parse(file.text().data(), file.text().data() + file.text().size()));
    } catch (const Json::parse_error& error) {
      fail("this is not valid JSON at byte {}", error.byte);
    } catch (const Json::exception& error) {
      fail("{}", error.what());
    }
  });
}

template <typename Read>
void read_json_if_present(const fs::path& path, const Read& read) {
  if (fs::exists(path)) read_json(MappedFile(path), read);
}

void add_stop_tokens(const Json& object, std::vector<Token>& stops) {
  // Iterating over a number visits it once, and over null never.
  for (const Json& id : member(object, "eos_token_id")) stops.push_back(convert<Token>(id, "eos_token_id"));
}

void read_rotary(const Json& text, bool is_llama, ModelConfig& config) {
  const Json& parameters = member(text, "rope_parameters");
  const auto setting = [&](const char* key, double usual) {
    return optional<double>(parameters, key).value_or(optional<double>(text, key).value_or(usual));
  };
  const double share = setting("partial_rotary_factor", is_llama ? 1 : 0.25);
  if (!(share > 0 && share <= 1)) fail("\"partial_rotary_factor\" is {}", share);
  config.attention.rotary = {.dimensions = static_cast<int>(share * config.attention.head_size),
                             .base = setting("rope_theta", 10000)};
  expect(text, "rope_interleaved", false);

  const Json& scaling = either(member(text, "rope_scaling"), parameters);
  const std::string kind =
      optional<std::string>(scaling, "rope_type").value_or(optional<std::string>(scaling, "type").value_or("default"));
  if (kind == "default" || kind == "mrope") return;
  if (kind != "yarn") fail("rotary scaling of type \"{}\" is not supported, only \"yarn\"", kind);
  expect(scaling, "beta_fast", 32.0);
  expect(scaling, "beta_slow", 1.0);
  expect(scaling, "truncate", true);
  for (const char* key : {"attention_factor", "mscale", "mscale_all_dim"}) {
    if (!member(scaling, key).is_null()) fail("YaRN's \"{}\" is not supported", key);
  }
  apply_yarn(config, required<double>(scaling, "factor"),
             optional<int>(scaling, "original_max_position_embeddings").value_or(config.max_context));
}

void read_hybrid_layers(const Json& text, ModelConfig& config) {
  if (const Json& types = member(text, "layer_types"); !types.is_null()) {
    if (!types.is_array() || types.size() != config.layers.size()) fail("\"layer_types\" must list every layer");
    for (size_t layer = 0; layer < types.size(); ++layer) {
      const auto type = convert<std::string>(types[layer], "layer_types");
      if (type != "full_attention" && type != "linear_attention") fail("layers of type \"{}\" are not supported", type);
      config.layers[layer] = type == "full_attention" ? Mixer::attention : Mixer::delta;
    }
  }
  expect(text, "attn_output_gate", true);
  expect(text, "linear_key_head_dim", 128);
  expect(text, "linear_value_head_dim", 128);
  expect(text, "linear_conv_kernel_dim", 4);
  config.delta = {required<int>(text, "linear_num_key_heads"), required<int>(text, "linear_num_value_heads")};
}

FolderConfig read_config(const Json& root) {
  const auto type = required<std::string>(root, "model_type");
  const bool is_llama = type == "llama";
  const bool has_experts = type == "qwen3_5_moe" || type == "qwen3_5_moe_text";
  if (!is_llama && !has_experts && type != "qwen3_5" && type != "qwen3_5_text") {
    fail("the architecture \"{}\" is not supported, only qwen3_5, qwen3_5_moe and SmolLM2's llama", type);
  }
  const auto method = optional<std::string>(member(root, "quantization_config"), "quant_method").value_or("exl3");
  if (method != "exl3") fail("{} quantization is not supported: use the model in EXL3, GGUF or 16 bits", method);

  const Json& text = either(member(root, "text_config"), root);
  expect<std::string>(text, "hidden_act", "silu");
  expect(text, "attention_bias", false);
  expect(text, "mlp_bias", false);

  FolderConfig result;
  ModelConfig& config = result.model;
  config.vocabulary_size = required<int>(text, "vocab_size");
  config.hidden_size = required<int>(text, "hidden_size");
  config.max_context = required<int>(text, "max_position_embeddings");
  config.norm_epsilon = optional<float>(text, "rms_norm_eps").value_or(1e-6F);
  config.layers = interleave_mixers(required<int>(text, "num_hidden_layers"),
                                    is_llama ? 1 : optional<int>(text, "full_attention_interval").value_or(4));
  const int heads = required<int>(text, "num_attention_heads");
  config.attention = {
      .head_count = heads,
      .kv_head_count = optional<int>(text, "num_key_value_heads").value_or(heads),
      .head_size = optional<int>(text, "head_dim").value_or(is_llama ? config.hidden_size / std::max(heads, 1) : 256),
      .gated = !is_llama};
  read_rotary(text, is_llama, config);
  if (!is_llama) read_hybrid_layers(text, config);
  if (has_experts) {
    config.experts = {required<int>(text, "num_experts"), required<int>(text, "num_experts_per_tok"),
                      required<int>(text, "moe_intermediate_size"),
                      required<int>(text, "shared_expert_intermediate_size")};
  } else {
    config.feed_forward_size = required<int>(text, "intermediate_size");
  }
  check_config(config);

  result.tied_embeddings = optional<bool>(root, "tie_word_embeddings").value_or(false) ||
                           optional<bool>(text, "tie_word_embeddings").value_or(false);
  add_stop_tokens(text, result.stop_tokens);
  return result;
}

void set_token(Vocabulary& vocabulary, Token id, const std::string& text, const ModelConfig& config) {
  if (id < 0 || id >= config.vocabulary_size) {
    fail("token {} lies outside the model's vocabulary of {}", id, config.vocabulary_size);
  }
  if (id >= std::ssize(vocabulary.tokens)) vocabulary.tokens.resize(id + 1);
  vocabulary.tokens[id] = text;
}

void check_smollm_split(const Json& root) {
  const Json& steps = member(member(root, "pre_tokenizer"), "pretokenizers");
  if (!steps.is_array() || steps.size() != 2 || member(steps[0], "type") != "Digits" ||
      member(steps[1], "type") != "ByteLevel" || !member(root, "normalizer").is_null()) {
    fail("this \"pre_tokenizer\" is not supported: of the Llama family, only SmolLM2's is");
  }
}

void read_tokenizer(const Json& root, const ModelConfig& config, Vocabulary& vocabulary) {
  const Json& model = member(root, "model");
  expect<std::string>(model, "type", "BPE");
  expect(model, "byte_fallback", false);
  // Qwen's split follows from the architecture: fine-tunes are often saved with an older model's pattern.
  if (!config.attention.gated) {
    check_smollm_split(root);
    vocabulary.split = Vocabulary::Split::smollm;
  }
  const Json& tokens = member(model, "vocab");
  if (!tokens.is_object()) fail("\"vocab\" is missing");
  for (const auto& [text, id] : tokens.get_ref<const Json::object_t&>()) {
    set_token(vocabulary, convert<Token>(id, "vocab"), text, config);
  }
  const Json& merges = member(model, "merges");
  vocabulary.merges.reserve(merges.size());
  for (const Json& merge : merges) {
    if (merge.is_array() && merge.size() == 2) {
      vocabulary.merges.emplace_back(convert<std::string>(merge[0], "merges"),
                                     convert<std::string>(merge[1], "merges"));
    } else {
      vocabulary.merges.push_back(split_merge(convert<std::string>(merge, "merges")));
    }
  }
}

// Special tokens are named by a string, or by an object that holds one.
std::string token_text(const Json& root, const char* key) {
  const Json& value = either(member(member(root, key), "content"), member(root, key));
  return value.is_null() ? "" : convert<std::string>(value, key);
}

std::string template_text(const Json& root) {
  const Json& value = member(root, "chat_template");
  if (!value.is_array()) return optional<std::string>(root, "chat_template").value_or("");
  for (const Json& entry : value) {
    if (member(entry, "name") == "default") return required<std::string>(entry, "template");
  }
  return "";
}

SamplingDefaults read_sampling(const Json& root, const char* repetition_key) {
  return {.temperature = optional<float>(root, "temperature"),
          .top_p = optional<float>(root, "top_p"),
          .min_p = optional<float>(root, "min_p"),
          .repetition_penalty = optional<float>(root, repetition_key),
          .presence_penalty = optional<float>(root, "presence_penalty"),
          .top_k = optional<int>(root, "top_k")};
}

}  // namespace

FolderConfig read_folder_config(const MappedFile& file) { return read_json(file, read_config); }

TowerConfig read_folder_tower_config(const fs::path& folder) {
  return read_json(MappedFile(folder / "config.json"), [](const Json& root) {
    const Json& vision = member(root, "vision_config");
    expect<std::string>(vision, "hidden_act", "gelu_pytorch_tanh");
    if (!member(vision, "deepstack_visual_indexes").empty()) fail("DeepStack in the vision tower is not supported");
    return TowerConfig{required<int>(vision, "depth"), required<int>(vision, "hidden_size"),
                       required<int>(vision, "num_heads"), required<int>(vision, "intermediate_size"),
                       required<int>(vision, "out_hidden_size")};
  });
}

TextAssets read_folder_text_assets(const fs::path& folder, const FolderConfig& config) {
  TextAssets assets;
  std::map<Token, AddedToken> added;
  const auto add_token = [&](Token id, const Json& entry) {
    if (added.contains(id)) return;
    added[id] = {id, required<std::string>(entry, "content"), optional<bool>(entry, "special").value_or(false)};
    set_token(assets.vocabulary, id, added[id].text, config.model);
  };
  read_json(MappedFile(folder / "tokenizer.json"), [&](const Json& root) {
    read_tokenizer(root, config.model, assets.vocabulary);
    for (const Json& entry : member(root, "added_tokens")) add_token(required<Token>(entry, "id"), entry);
  });
  read_json_if_present(folder / "tokenizer_config.json", [&](const Json& root) {
    for (const auto& [key, entry] : member(root, "added_tokens_decoder").items()) {
      Token id = -1;
      std::from_chars(key.data(), key.data() + key.size(), id);
      add_token(id, entry);
    }
    assets.bos_token = token_text(root, "bos_token");
    assets.eos_token = token_text(root, "eos_token");
    assets.chat_template = template_text(root);
  });
  for (auto& [id, token] : added) assets.vocabulary.added.push_back(std::move(token));

  if (const fs::path path = folder / "chat_template.jinja"; fs::exists(path)) {
    assets.chat_template = without_byte_order_mark(MappedFile(path).text());
  } else if (assets.chat_template.empty()) {
    read_json_if_present(folder / "chat_template.json",
                         [&](const Json& root) { assets.chat_template = template_text(root); });
  }

  read_json_if_present(folder / "generation_config.json", [&](const Json& root) {
    add_stop_tokens(root, assets.stop_tokens);
    assets.sampling = read_sampling(root, "repetition_penalty");
  });
  assets.stop_tokens.insert(assets.stop_tokens.end(), config.stop_tokens.begin(), config.stop_tokens.end());
  complete_stop_tokens(assets);
  return assets;
}

std::optional<OllamaManifest> read_ollama_manifest(const fs::path& path) {
  const fs::path tag = fs::absolute(path).lexically_normal();
  const fs::path manifests = tag.parent_path().parent_path().parent_path().parent_path();
  if (manifests.filename() != "manifests" || tag.extension() == ".gguf") return std::nullopt;
  return read_json(MappedFile(path), [&](const Json& root) {
    OllamaManifest manifest{.name = tag.parent_path().filename().string() + ":" + tag.filename().string()};
    for (const Json& layer : member(root, "layers")) {
      auto digest = required<std::string>(layer, "digest");
      std::ranges::replace(digest, ':', '-');
      const fs::path blob = manifests.parent_path() / "blobs" / fs::path(digest).filename();
      const auto type = required<std::string>(layer, "mediaType");
      if (type == "application/vnd.ollama.image.model") manifest.model = blob;
      if (type == "application/vnd.ollama.image.projector") manifest.tower = blob;
      if (type == "application/vnd.ollama.image.params") {
        manifest.sampling =
            read_json(MappedFile(blob), [](const Json& values) { return read_sampling(values, "repeat_penalty"); });
      }
    }
    if (manifest.model.empty()) fail("this Ollama model is not stored as GGUF");
    return manifest;
  });
}

}  // namespace pergola
