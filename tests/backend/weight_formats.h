#pragma once

#include <string>
#include <vector>

#include "backend/harness.h"
#include "formats/blocks.h"

namespace pergola::testing {

inline std::vector<WeightFormat> block_formats() {
  std::vector<WeightFormat> formats;
  for (const TensorType type : block_types()) formats.push_back({type});
  return formats;
}

inline std::vector<WeightFormat> trellis_formats() {
  std::vector<WeightFormat> formats;
  for (const Codebook codebook : {Codebook::mul1, Codebook::mcg, Codebook::three_instruction}) {
    for (int half_bits = 2; half_bits <= 16; ++half_bits) {
      const bool exists = half_bits % 2 == 0 || (half_bits < 8 && codebook == Codebook::mul1);
      if (exists) formats.push_back({TensorType::exl3, half_bits, codebook});
    }
  }
  return formats;
}

inline constexpr WeightFormat mul1_4 = {TensorType::exl3, 8, Codebook::mul1};
inline constexpr WeightFormat mcg_3 = {TensorType::exl3, 6, Codebook::mcg};

inline std::string name_of(WeightFormat format) {
  std::string name(tensor_type_name(format.type));
  if (format.type != TensorType::exl3) return name;
  name += " " + std::to_string(format.half_bits / 2) + (format.half_bits % 2 == 0 ? "" : ".5");
  return name + (format.codebook == Codebook::mul1 ? " mul1" : format.codebook == Codebook::mcg ? " mcg" : " 3inst");
}

// The RMS error that one product may have, by the arithmetic that it is allowed.
inline double product_tolerance(DeviceKind device, WeightFormat format, StepKind step) {
  constexpr double sixteen_bits = 0.002;
  constexpr double eight_bit_activations = 0.01;
  constexpr double eight_bit_prefill = 0.015;
  const bool trellis = format.type == TensorType::exl3;
  if (block_geometry(format.type).weights == 1) return sixteen_bits;
  if (device == DeviceKind::cpu) return trellis ? sixteen_bits : eight_bit_activations;
  if (step == StepKind::prefill) return eight_bit_prefill;
  return trellis && format.codebook == Codebook::mul1 ? eight_bit_activations : sixteen_bits;
}

// A gated feed-forward layer adds up three products' errors, of which the gate's grows in the SiLU, and the last has
// inputs with long tails.
inline constexpr double feed_forward_error_growth = 2.5;

struct StepSize {
  StepKind kind;
  int rows;
};

inline std::string name_of(StepSize size) {
  return std::to_string(size.rows) + (size.kind == StepKind::decode ? " decode rows" : " prefill rows");
}

}  // namespace pergola::testing
