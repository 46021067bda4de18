#pragma once

#include <memory>
#include <string>

#include "formats/checkpoint.h"

// Models of real shapes with seeded random weights, for timing and for tests: synthetic:SHAPE:WEIGHTS[:layers=N].
//
//   SHAPE    0.8b, 2b, 4b, 9b, 27b, 35b-a3b, 122b-a10b; or tiny, tiny-moe, with a vocabulary of 2,048
//   WEIGHTS  exl3-RATE[-mcg|-3inst], q4_k_m, or any one GGUF type, such as iq4_xs, q8_0, bf16 or f16
namespace pergola {

bool is_synthetic(std::string_view location);

std::unique_ptr<Checkpoint> open_synthetic(const std::string& location);

// Random blocks of a block type whose weights have a mean near zero and an RMS near `rms`.
SyntheticBytes synthetic_blocks(TensorType type, float rms, uint64_t seed);

uint64_t seed_of(std::string_view name);

// EXL3's scales for `size` values: of either sign, within a quarter of `magnitude`, and exact in 16 bits.
std::vector<float> random_scales(int size, float magnitude, uint64_t seed);

// A BPE vocabulary of letter runs with Qwen's added tokens, for an embedding of `vocabulary_size` rows.
TextAssets synthetic_text_assets(int vocabulary_size);

}  // namespace pergola
