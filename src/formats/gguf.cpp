#include <fmt/format.h>

#include <deque>

#include "formats/blocks.h"
#include "formats/folder_json.h"
#include "formats/gguf_file.h"
#include "formats/names.h"
#include "formats/stored_checkpoint.h"
#include "formats/tower.h"

namespace pergola {
namespace {

namespace fs = std::filesystem;

// The metadata under the architecture's prefix.
class Settings {
 public:
  Settings(const GgufFile& file, std::string_view architecture)
      : file_(file), prefix_(std::string(architecture) + ".") {}

  std::optional<int> integer(const char* key) const { return file_.integer(prefix_ + key); }
  std::optional<double> number(const char* key) const { return file_.number(prefix_ + key); }
  std::optional<std::string_view> string(const char* key) const { return file_.string(prefix_ + key); }

  // Ollama gives some counts per layer, with zeros for the layers that they do not apply to.
  int count(const char* key) const {
    const std::vector<int> values = file_.integers(prefix_ + key);
    if (values.empty()) fail("the key {}{} is missing", prefix_, key);
    return std::ranges::max(values);
  }

  // Refuses any value but the one that the engine implements.
  void expect(const char* key, double supported) const {
    const double value = number(key).value_or(supported);
    if (value != supported) fail("{}{} = {} is not supported", prefix_, key, value);
  }

 private:
  const GgufFile& file_;
  std::string prefix_;
};

void read_rotary(const Settings& settings, bool is_llama, ModelConfig& config) {
  config.attention.rotary = {
      .dimensions = settings.integer("rope.dimension_count").value_or(config.attention.head_size / (is_llama ? 1 : 4)),
      .base = settings.number("rope.freq_base").value_or(10000),
      .adjacent_pairs = is_llama};
  const std::string_view scaling = settings.string("rope.scaling.type").value_or("none");
  if (scaling == "none") return;
  if (scaling != "yarn") fail("rotary scaling of type \"{}\" is not supported, only \"yarn\"", scaling);
  settings.expect("rope.scaling.yarn_beta_fast", 32);
  settings.expect("rope.scaling.yarn_beta_slow", 1);
  settings.expect("rope.scaling.attn_factor", 1);
  apply_yarn(config, settings.number("rope.scaling.factor").value_or(1),
             settings.integer("rope.scaling.original_context_length").value_or(config.max_context));
}

Vocabulary read_vocabulary(const GgufFile& file, const ModelConfig& config) {
  const std::string_view model = file.string("tokenizer.ggml.model").value_or("none");
  if (model != "gpt2") fail("the tokenizer \"{}\" is not supported, only byte-level BPE (gpt2)", model);
  Vocabulary vocabulary;
  if (!config.attention.gated) {
    const std::string_view split = file.string("tokenizer.ggml.pre").value_or("default");
    if (split != "smollm")
      fail("the pre-tokenizer \"{}\" is not supported: of the Llama family, only smollm is", split);
    vocabulary.split = Vocabulary::Split::smollm;
  }
  std::vector<std::string_view> tokens = file.strings("tokenizer.ggml.tokens");
  if (tokens.empty() || std::ssize(tokens) > config.vocabulary_size) {
    fail("the tokenizer has {} tokens, and the model {}", tokens.size(), config.vocabulary_size);
  }
  std::vector<int> kinds = file.integers("tokenizer.ggml.token_type");
  kinds.resize(tokens.size(), static_cast<int>(GgufTokenKind::normal));
  const auto is = [&](size_t id, GgufTokenKind kind) { return kinds[id] == static_cast<int>(kind); };
  while (!tokens.empty() && is(tokens.size() - 1, GgufTokenKind::unused)) tokens.pop_back();
  vocabulary.tokens.assign(tokens.begin(), tokens.end());
  for (Token id = 0; id < std::ssize(tokens); ++id) {
    if (!is(id, GgufTokenKind::control) && !is(id, GgufTokenKind::user_defined)) continue;
    // Replies are parsed by these tags, so they stay in the text even where a converter marks them as control tokens.
    const std::string_view text = tokens[id];
    const bool is_tag = text.ends_with("think>") || text.ends_with("tool_call>") || text.ends_with("tool_response>");
    vocabulary.added.push_back({id, std::string(text), is(id, GgufTokenKind::control) && !is_tag});
  }
  for (const std::string_view merge : file.strings("tokenizer.ggml.merges")) {
    vocabulary.merges.push_back(split_merge(merge));
  }
  return vocabulary;
}

class GgufCheckpoint : public StoredCheckpoint {
 public:
  explicit GgufCheckpoint(const fs::path& path) : manifest_(read_ollama_manifest(path)) {
    open_parts(manifest_ ? manifest_->model : path);
    read_config();
    name_ = manifest_ ? manifest_->name : model_file_stem(path);
    if (name_.starts_with("sha256-")) name_ = header().string("general.name").value_or(name_.substr(0, 19));

    const std::string mtp_block = fmt::format("blk.{}.", config_.layers.size());
    const bool has_mtp = index_.contains(mtp_block + "nextn.eh_proj.weight") || index_.contains("mtp.fc.weight");
    const TensorVisitor add = [&](const TensorSpec& spec) { add_tensor(spec); };
    if (index_.contains("blk.0.attn_norm.weight") || !has_mtp) visit_trunk_tensors(config_, add);
    if (has_mtp) visit_mtp_tensors(config_, add);

    const Census census = take_census();
    description_ = fmt::format("GGUF {} {:.2f} bpw", tensor_type_name(census.type), census.bits_per_weight);
  }

  TextAssets read_text_assets() const override {
    const GgufFile& file = header();
    return reading(file.file().path(), [&] {
      TextAssets assets{.vocabulary = read_vocabulary(file, config_)};
      const auto token_text = [&](const char* key) {
        const double id = file.number(key).value_or(-1);
        const std::vector<std::string>& tokens = assets.vocabulary.tokens;
        return id >= 0 && id < static_cast<double>(tokens.size()) ? tokens[static_cast<size_t>(id)] : "";
      };
      assets.bos_token = token_text("tokenizer.ggml.bos_token_id");
      assets.eos_token = token_text("tokenizer.ggml.eos_token_id");
      for (const char* key :
           {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eos_token_ids", "tokenizer.ggml.eot_token_id"}) {
        for (const Token id : file.integers(key)) assets.stop_tokens.push_back(id);
      }
      complete_stop_tokens(assets);
      // Ollama renders prompts in code, so its files may come without a template.
      assets.chat_template = file.string("tokenizer.chat_template").value_or(is_llama() ? "" : builtin_chat_template());
      assets.sampling = {.temperature = file.number("general.sampling.temp"),
                         .top_p = file.number("general.sampling.top_p"),
                         .min_p = file.number("general.sampling.min_p"),
                         .repetition_penalty = file.number("general.sampling.penalty_repeat"),
                         .top_k = file.integer("general.sampling.top_k")};
      if (manifest_ && manifest_->sampling) assets.sampling = *manifest_->sampling;
      return assets;
    });
  }

  std::unique_ptr<TowerWeights> find_tower() const override {
    const fs::path& path = header().file().path();
    if (is_llama()) return nullptr;
    if (manifest_ && !manifest_->tower.empty()) return open_gguf_tower(manifest_->tower);
    if (index_.contains("v.blk.0.attn_out.weight")) return open_gguf_tower(path);
    return find_tower_beside(path, config_.hidden_size);
  }

 private:
  const GgufFile& header() const { return files_.front(); }
  bool is_llama() const { return !config_.attention.gated; }

  void open_parts(const fs::path& path) {
    const std::vector<std::string> parts = split_file_parts(path);
    for (const std::string& part : parts) {
      if (!fs::exists(part)) fail("the part {} is missing", part);
      const GgufFile& file = files_.emplace_back(part);
      // A file that llama-gguf-split has merged keeps the keys, with a count of zero.
      const int count = std::max(file.integer("split.count").value_or(1), 1);
      const int number = file.integer("split.no").value_or(0);
      if (count != std::ssize(parts) || number != std::ssize(files_) - 1) {
        fail("{} is part {} of {}, so its name must end in -{:05}-of-{:05}.gguf, with the other parts beside it", part,
             number + 1L, count, number + 1L, count);
      }
      identity_ += file.file().identity();
      for (const GgufTensor& tensor : file.tensors()) {
        if (!index_.emplace(tensor.name, &tensor).second) fail("tensor {} is there twice", tensor.name);
      }
    }
    const int total = header().integer("split.tensors.count").value_or(static_cast<int>(index_.size()));
    if (total != std::ssize(index_)) fail("the parts hold {} tensors, but should hold {}", index_.size(), total);
  }

  void read_config() {
    const std::string_view architecture = header().string("general.architecture").value_or("none");
    if (architecture == "clip") fail("this is a vision tower (mmproj), not a model");
    if (architecture != "qwen35" && architecture != "qwen35moe" && architecture != "llama") {
      fail("the architecture \"{:.64}\" is not supported, only qwen35, qwen35moe and SmolLM2's llama", architecture);
    }
    const Settings settings(header(), architecture);
    const std::vector<uint64_t>& embedding = at("token_embd.weight").shape;
    config_.vocabulary_size = static_cast<int>(std::min<uint64_t>(embedding.back(), INT32_MAX));
    config_.hidden_size = settings.count("embedding_length");
    config_.max_context = settings.count("context_length");
    config_.norm_epsilon = static_cast<float>(settings.number("attention.layer_norm_rms_epsilon").value_or(1e-6));
    const int heads = settings.count("attention.head_count");
    config_.attention = {
        .head_count = heads,
        .kv_head_count = settings.count("attention.head_count_kv"),
        .head_size = settings.integer("attention.key_length").value_or(config_.hidden_size / std::max(heads, 1)),
        .gated = architecture != "llama"};
    settings.expect("attention.value_length", config_.attention.head_size);
    read_rotary(settings, is_llama(), config_);

    const int mtp_layers = std::max(settings.integer("nextn_predict_layers").value_or(0), 0);
    config_.layers = interleave_mixers(std::max(settings.count("block_count"), 0) - mtp_layers,
                                       is_llama() ? 1 : settings.integer("full_attention_interval").value_or(4));
    if (is_llama()) {
      settings.expect("expert_count", 0);
      if (index_.contains("rope_freqs.weight")) fail("Llama 3's rotary scaling (rope_freqs) is not supported");
    } else {
      read_delta(settings);
    }
    if (architecture == "qwen35moe") {
      config_.experts = {settings.count("expert_count"), settings.count("expert_used_count"),
                         settings.count("expert_feed_forward_length"),
                         settings.count("expert_shared_feed_forward_length")};
    } else {
      config_.feed_forward_size = settings.count("feed_forward_length");
    }
    check_config(config_);
  }

  void read_delta(const Settings& settings) {
    settings.expect("ssm.conv_kernel", 4);
    settings.expect("ssm.state_size", 128);
    config_.delta = {.key_head_count = settings.count("ssm.group_count"),
                     .value_head_count = settings.count("ssm.time_step_rank"),
                     .tiled_heads = settings.integer("ssm.v_head_reordered") != 0};
    // The tensors overrule the interval. A draft file has none of them.
    for (size_t layer = 0; layer < config_.layers.size(); ++layer) {
      if (index_.contains(fmt::format("blk.{}.ssm_a", layer))) config_.layers[layer] = Mixer::delta;
      if (index_.contains(fmt::format("blk.{}.attn_q.weight", layer))) config_.layers[layer] = Mixer::attention;
    }
  }

  const GgufTensor& at(const std::string& name) const {
    const auto found = index_.find(name);
    if (found == index_.end()) fail("tensor {} is missing", name);
    return *found->second;
  }

  // Where a tensor's weights are: slice `index` of the `count` that a stored tensor has.
  struct Place {
    std::string name;
    uint64_t index = 0;
    uint64_t count = 1;
  };

  Place locate(const TensorSpec& spec) const {
    const std::string name = gguf_tensor_name(spec, is_llama());
    const std::string leaf = name.substr(spec.layer < 0 ? 0 : name.find('.', 4) + 1);
    const std::string block = name.substr(0, name.size() - leaf.size());
    const bool is_expert = spec.expert >= 0;
    const Place usual = {name, static_cast<uint64_t>(is_expert ? spec.expert : 0),
                         static_cast<uint64_t>(is_expert ? config_.experts.count : 1)};
    if (index_.contains(name)) return usual;

    std::vector<Place> others;
    if (is_expert && !spec.leaf.ends_with("down_proj")) {
      others.push_back({block + "ffn_gate_up_exps.weight", 2 * usual.index + (spec.leaf.ends_with("up_proj") ? 1 : 0),
                        2 * usual.count});
    }
    if (spec.role == TensorRole::step_bias) others.push_back({block + "ssm_dt"});
    // Ollama keeps Hugging Face's scope for MTP, with the rest of the name in either spelling.
    if (spec.layer == std::ssize(config_.layers)) {
      others.push_back({spec.name() + ".weight"});
      others.push_back({spec.scope + leaf, usual.index, usual.count});
    }
    if (spec.leaf == "mtp.norm") others.push_back({"output_norm.weight"});
    const auto found = std::ranges::find_if(others, [&](const Place& place) { return index_.contains(place.name); });
    return found == others.end() ? usual : *found;
  }

  void add_tensor(const TensorSpec& spec) {
    const Place place = locate(spec);
    if (spec.role == TensorRole::head && !index_.contains(place.name)) return;
    const GgufTensor& tensor = at(place.name);
    std::vector<uint64_t> expected = {static_cast<uint64_t>(spec.inputs), static_cast<uint64_t>(spec.outputs), 1};
    if (place.count > 1) {
      expected[2] = config_.experts.count;
      expected[1] *= place.count / expected[2];
    }
    std::vector<uint64_t> squeezed = tensor.shape;
    std::erase(expected, 1);
    std::erase(squeezed, 1);
    if (squeezed != expected || tensor.shape[0] != static_cast<uint64_t>(spec.inputs)) {
      fail("tensor {} has the shape {}, but the metadata imply {}", tensor.name, describe_shape(tensor.shape),
           describe_shape(expected));
    }
    if (spec.role == TensorRole::projection && spec.expert < 0) {
      const std::string bias = place.name.substr(0, place.name.rfind('.')) + ".bias";
      if (index_.contains(bias)) fail("biases such as {} are not supported", bias);
    }
    const size_t size = tensor.bytes.size() / place.count;
    StoredTensor stored{tensor.type, spec.outputs, spec.inputs, tensor.bytes.subspan(place.index * size, size)};
    if (spec.role == TensorRole::norm && place.name.starts_with("mtp.")) stored.change = StoredTensor::Change::add_one;
    tensors_.emplace(spec.name(), stored);
  }

  std::optional<OllamaManifest> manifest_;
  std::deque<GgufFile> files_;
  std::unordered_map<std::string_view, const GgufTensor*> index_;
};

}  // namespace

std::unique_ptr<Checkpoint> open_gguf(const fs::path& path) {
  return reading(path, [&] { return std::make_unique<GgufCheckpoint>(path); });
}

}  // namespace pergola
