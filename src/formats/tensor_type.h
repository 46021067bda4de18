#pragma once

#include <cstdint>

namespace pergola {

// How a matrix's weights are stored. GGUF's types keep their numbers.
enum class TensorType : uint8_t {
  f32 = 0,
  f16 = 1,
  q4_0 = 2,
  q4_1 = 3,
  q5_0 = 6,
  q5_1 = 7,
  q8_0 = 8,
  q2_k = 10,
  q3_k = 11,
  q4_k = 12,
  q5_k = 13,
  q6_k = 14,
  iq2_xxs = 16,
  iq2_xs = 17,
  iq3_xxs = 18,
  iq1_s = 19,
  iq4_nl = 20,
  iq3_s = 21,
  iq2_s = 22,
  iq4_xs = 23,
  iq1_m = 29,
  bf16 = 30,
  mxfp4 = 39,
  exl3 = 200,
  exl3_embedding = 201,
};

// A row of any type but the two of EXL3 is a run of such blocks.
struct BlockGeometry {
  int weights;
  int bytes;
};

constexpr BlockGeometry block_geometry(TensorType type) {
  switch (type) {
      // clang-format off
    case TensorType::f32: return {1, 4};
    case TensorType::f16: case TensorType::bf16: return {1, 2};
    case TensorType::q4_0: case TensorType::iq4_nl: return {32, 18};
    case TensorType::q4_1: return {32, 20};
    case TensorType::q5_0: return {32, 22};
    case TensorType::q5_1: return {32, 24};
    case TensorType::q8_0: return {32, 34};
    case TensorType::mxfp4: return {32, 17};
    case TensorType::q2_k: return {256, 84};
    case TensorType::q3_k: case TensorType::iq3_s: return {256, 110};
    case TensorType::q4_k: return {256, 144};
    case TensorType::q5_k: return {256, 176};
    case TensorType::q6_k: return {256, 210};
    case TensorType::iq1_s: return {256, 50};
    case TensorType::iq1_m: return {256, 56};
    case TensorType::iq2_xxs: return {256, 66};
    case TensorType::iq2_xs: return {256, 74};
    case TensorType::iq2_s: return {256, 82};
    case TensorType::iq3_xxs: return {256, 98};
    case TensorType::iq4_xs: return {256, 136};
    case TensorType::exl3: case TensorType::exl3_embedding: break;
      // clang-format on
  }
  return {0, 0};
}

enum class Codebook : uint8_t { three_instruction, mcg, mul1 };

// A trellis window w hashes to multiplier * w + addend, mod 2^32.
struct CodebookHash {
  uint32_t multiplier;
  uint32_t addend;
};

constexpr CodebookHash codebook_hash(Codebook codebook) {
  if (codebook == Codebook::three_instruction) return {89226354, 64248484};
  return {codebook == Codebook::mcg ? 0xCBAC1FEDU : 0x83DCD12DU, 0};
}

// Before its rounding to 16 bits, a mul1 weight is slope * (the sum of the hash's bytes) + offset.
inline constexpr float mul1_slope = 1774.0F / 262144.0F;
inline constexpr float mul1_offset = -3.453125F;

// EXL3 rotates inputs and outputs by a Hadamard matrix in runs of this many, and pads both sizes to match.
inline constexpr int hadamard_width = 128;

}  // namespace pergola
