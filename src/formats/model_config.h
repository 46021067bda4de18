#pragma once

#include <cstdint>
#include <vector>

namespace pergola {

struct RotaryConfig {
  int dimensions = 0;  // How many of a head's dimensions rotate.
  double base = 0;
  bool adjacent_pairs = false;  // Pairs are (2i, 2i + 1), as in Llama's GGUF files, not (i, i + dimensions / 2).
  double yarn_factor = 1;       // 1 without YaRN.
  int yarn_original_context = 0;
};

struct AttentionConfig {
  int head_count = 0;
  int kv_head_count = 0;
  int head_size = 0;   // 64, 128 or 256.
  bool gated = false;  // The query projection gives each head's query, then its gate.
  RotaryConfig rotary;
};

// Gated DeltaNet. Heads are always 128 wide and the convolution has four taps.
struct DeltaConfig {
  int key_head_count = 0;
  int value_head_count = 0;
  bool tiled_heads = false;  // GGUF's order.

  constexpr int key_head(int value_head) const {
    return tiled_heads ? value_head % key_head_count : value_head / (value_head_count / key_head_count);
  }
};

struct ExpertConfig {
  int count = 0;  // 0 in a dense model.
  int chosen = 0;
  int width = 0;
  int shared_width = 0;
};

enum class Mixer : uint8_t { attention, delta };

// The trunk's shape. An MTP layer has the same attention and feed-forward shapes.
struct ModelConfig {
  int vocabulary_size = 0;  // Rows of the embedding, padding included.
  int hidden_size = 0;
  int feed_forward_size = 0;
  int max_context = 0;
  float norm_epsilon = 0;
  std::vector<Mixer> layers;
  AttentionConfig attention;
  DeltaConfig delta;
  ExpertConfig experts;
};

}  // namespace pergola
