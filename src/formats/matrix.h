#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/tensor_type.h"

namespace pergola {

// Weights that exist only as a recipe, so that any device can make the same ones. Byte i is byte i % 8 (little-endian)
// of random_bits(seed, i / 8), ANDed with keep[i % n] and ORed with force[i % n], where n is the length of both.
struct SyntheticBytes {
  uint64_t seed = 0;
  std::vector<uint8_t> keep;
  std::vector<uint8_t> force;
};

// A view of one matrix as its file stores it: y = W x + bias. The checkpoint that gave it owns the bytes.
struct Matrix {
  std::string name;
  TensorType type = TensorType::f32;
  int outputs = 0;  // True sizes, without EXL3's padding.
  int inputs = 0;

  // `outputs` rows of blocks, or EXL3's trellis. At any alignment. Empty when `synthetic` is set.
  std::span<const std::byte> bytes;
  std::optional<SyntheticBytes> synthetic;

  // EXL3 alone. The scales (suh, svh) have the padded sizes; an embedding keeps its signs in `input_scales`.
  int half_bits = 0;  // Twice the bits per weight.
  Codebook codebook = Codebook::mul1;
  std::vector<float> input_scales;
  std::vector<float> output_scales;

  std::vector<float> bias;  // Empty but in the vision tower.

  // The size of the stored weights, synthetic or not.
  size_t byte_count() const;
};

// Copies stored bytes from `offset` on, making them if they are synthetic.
void read_bytes(const Matrix& matrix, size_t offset, std::span<std::byte> destination);

// The definition of every type: the `inputs` weights of one output, which for an embedding is a token. Not for
// TensorType::exl3, whose rows are rotated into each other.
void decode_row(const Matrix& matrix, int row, std::span<float> weights);

// All of W as [outputs][inputs], for any type, with EXL3's rotations and scales applied.
std::vector<float> decode_matrix(const Matrix& matrix);

}  // namespace pergola
