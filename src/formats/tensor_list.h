#pragma once

#include <functional>
#include <string>

#include "formats/model_config.h"

// What a config implies: each tensor's canonical name and shape. Readers, writers and synthetic models all follow it.
namespace pergola {

enum class TensorRole : uint8_t {
  embedding,
  head,
  projection,  // Quantized in every format.
  router,      // Of experts, or the shared expert's gate.
  head_gate,   // DeltaNet's in_proj_a and in_proj_b.
  norm,        // Qwen's folders store it less one.
  plain_norm,  // DeltaNet's, stored as it is.
  convolution,
  decay,
  step_bias,
};

// The others are read as vectors.
constexpr bool is_matrix(TensorRole role) { return role <= TensorRole::head_gate; }

struct TensorSpec {
  std::string scope;  // "layers.3.", "mtp.layers.0.", or empty outside the layers.
  std::string leaf;   // The rest of the name, with no expert number: "mlp.experts.up_proj".
  TensorRole role;
  int outputs;  // 1 for a vector.
  int inputs;
  int layer = -1;  // MTP's tensors count as the layer after the last.
  int expert = -1;

  std::string name() const;
};

using TensorVisitor = std::function<void(const TensorSpec&)>;

void visit_trunk_tensors(const ModelConfig& config, const TensorVisitor& visit);
void visit_mtp_tensors(const ModelConfig& config, const TensorVisitor& visit);

// Refuses sizes that make no sense or that the engine cannot run. After it, products of two sizes cannot overflow.
void check_config(const ModelConfig& config);

// Attention in every `interval`th layer, DeltaNet in the others.
std::vector<Mixer> interleave_mixers(int layer_count, int interval);

// Switches YaRN on, and lengthens the context to match.
void apply_yarn(ModelConfig& config, double factor, int original_context);

}  // namespace pergola
