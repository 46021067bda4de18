#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/numeric.h"
#include "formats/matrix.h"
#include "formats/model_config.h"

namespace pergola {

struct TowerWeights;

struct AddedToken {
  Token id = 0;
  std::string text;
  bool special = false;  // Left out of decoded text.
};

// A byte-level BPE vocabulary, whichever file it came from.
struct Vocabulary {
  std::vector<std::string> tokens;  // By id, in the GPT-2 byte alphabet; added tokens as they are. No padding ids.
  std::vector<std::pair<std::string, std::string>> merges;  // By rank.
  std::vector<AddedToken> added;
  enum class Split : uint8_t { qwen, smollm } split = Split::qwen;  // Qwen's also normalises to NFC.
};

struct SamplingDefaults {
  std::optional<float> temperature, top_p, min_p, repetition_penalty, presence_penalty;
  std::optional<int> top_k;
};

struct TextAssets {
  Vocabulary vocabulary;
  std::string chat_template;  // Empty if the model has none.
  std::string bos_token, eos_token;
  std::vector<Token> stop_tokens;
  SamplingDefaults sampling;
};

// A model's files behind canonical names, which are those of Hugging Face without the trunk's prefix or ".weight":
//
//   embed_tokens, lm_head (the embedding again when tied), norm
//   layers.N.{input_layernorm, post_attention_layernorm}
//   layers.N.self_attn.{q_proj, k_proj, v_proj, o_proj, q_norm, k_norm}
//   layers.N.linear_attn.{in_proj_qkv, in_proj_z, in_proj_a, in_proj_b, out_proj, conv1d, decay, dt_bias, norm}
//   layers.N.mlp.{gate_proj, up_proj, down_proj}, or
//   layers.N.mlp.{gate, shared_expert_gate, shared_expert.*_proj, experts.E.*_proj}
//   mtp.{fc, pre_fc_norm_embedding, pre_fc_norm_hidden, norm}, mtp.layers.0.*
//
// Every norm's vector is the plain multiplier (any + 1 is applied), `decay` is -exp(A_log), and `conv1d` is
// [channel][tap]. Opening checks each tensor's presence and shape against the config.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  virtual const ModelConfig& config() const = 0;
  virtual bool contains(std::string_view name) const = 0;
  virtual Matrix matrix(std::string_view name) const = 0;
  virtual std::vector<float> vector(std::string_view name) const = 0;

  // Parses the tokenizer and its companions: slow enough to run beside the loading of weights.
  virtual TextAssets read_text_assets() const = 0;

  // The vision tower that is in the model's files or beside them, or null. It must not outlive this object.
  virtual std::unique_ptr<TowerWeights> find_tower() const;

  // A short name for users, such as "Qwen3.5-9B".
  virtual std::string name() const = 0;
  // The weights' format in a few words, such as "EXL3 4.0 bpw mul1" or "synthetic Q4_K_M".
  virtual std::string description() const = 0;
  // Differs whenever the weights may differ.
  virtual std::string fingerprint() const = 0;
};

// Opens a folder, a GGUF file or synthetic:SHAPE:WEIGHTS.
std::unique_ptr<Checkpoint> open_checkpoint(const std::string& location);

}  // namespace pergola
