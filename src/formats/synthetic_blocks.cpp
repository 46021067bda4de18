#include <algorithm>
#include <cmath>

#include "formats/blocks.h"
#include "formats/scalars.h"
#include "formats/synthetic.h"

namespace pergola {
namespace {

using enum TensorType;

// Where a block keeps its 16-bit scale, and the multiple of it that, stored next to it, centres the weights.
struct ScaleField {
  int offset = 0;
  float centring = 0;
};

ScaleField scale_field(TensorType type) {
  switch (type) {
      // clang-format off
    case q4_1: return {0, -7.5F};
    case q5_1: return {0, -15.5F};
    case q2_k: return {80, 1.5F};
    case q3_k: return {108};
    case q4_k: return {0, 7.5F};
    case q5_k: return {0, 15.5F};
    case q6_k: return {208};
    default: return {};
      // clang-format on
  }
}

// Makes the 16 bits at `offset` equal `value`, but for those of `random`.
void fix_word(SyntheticBytes& recipe, int offset, uint32_t value, uint32_t random) {
  for (int byte = 0; byte < 2; ++byte) {
    recipe.keep[offset + byte] = random >> 8 * byte & 255;
    recipe.force[offset + byte] = (value & ~random) >> 8 * byte & 255;
  }
}

SyntheticBytes blocks_with_scale(TensorType type, float scale, uint64_t seed) {
  const size_t size = block_geometry(type).bytes;
  SyntheticBytes recipe{seed, std::vector<uint8_t>(size, 255), std::vector<uint8_t>(size, 0)};
  const auto exponent = static_cast<uint32_t>(std::lround(std::log2(scale)) + 127);
  const uint32_t half = narrow_f16(scale);
  if (type == f32 || type == bf16) {
    fix_word(recipe, type == f32 ? 2 : 0, exponent << 7, 0x807F);
  } else if (type == f16) {
    fix_word(recipe, 0, narrow_f16(std::bit_cast<float>(exponent << 23)), 0x83FF);
  } else if (type == mxfp4) {
    fix_word(recipe, 0, exponent, 0xFF00);
  } else if (type == iq1_m) {
    for (int nibble = 0; nibble < 4; ++nibble) fix_word(recipe, 48 + 2 * nibble, half >> 4 * nibble << 12, 0x0FFF);
  } else if (const auto [offset, centring] = scale_field(type); centring != 0) {
    fix_word(recipe, offset, half, 0x0001);
    fix_word(recipe, offset + 2, narrow_f16(widen_f16(half) * centring), 0x0001);
  } else {
    fix_word(recipe, offset, half, 0x8007);
  }
  return recipe;
}

// The RMS of a type's weights when its scale is one.
float natural_rms(TensorType type) {
  static const auto table = [] {
    std::array<float, 256> result{};
    for (const TensorType each : block_types()) {
      const std::vector<float> weights =
          decode_matrix({.type = each, .outputs = 1, .inputs = 8192, .synthetic = blocks_with_scale(each, 1, 0)});
      double sum = 0;
      for (const double weight : weights) sum += weight * weight;
      result[static_cast<size_t>(each)] = static_cast<float>(std::sqrt(sum / static_cast<double>(weights.size())));
    }
    return result;
  }();
  return table[static_cast<size_t>(type)];
}

}  // namespace

SyntheticBytes synthetic_blocks(TensorType type, float rms, uint64_t seed) {
  return blocks_with_scale(type, rms / natural_rms(type), seed);
}

}  // namespace pergola
