#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/tensor_type.h"

namespace pergola::cuda {

// Activations are rotated and scaled in groups of this many, a warp to a group.
inline constexpr int group_size = hadamard_width;
inline constexpr int max_hidden_groups = 64;

// In a matrix kernel each of four lanes takes 32 consecutive inputs of a group, in 16-byte pieces. Storing the lanes'
// first pieces together, then their second ones, makes every access whole sectors. This is the place of a byte within
// a group of `element_bytes`-wide values.
constexpr unsigned interleaved_byte(unsigned byte, unsigned element_bytes) {
  const unsigned lane_bytes = 32 * element_bytes;
  return byte % lane_bytes / 16 * 64 + byte / lane_bytes * 16 + byte % 16;
}

// The same with 4-byte words for pieces, which is how the tensor cores read shared memory.
constexpr unsigned interleaved_word(unsigned byte, unsigned element_bytes) {
  const unsigned lane_bytes = 32 * element_bytes;
  return byte % lane_bytes / 4 * 16 + byte / lane_bytes * 4;
}

// The narrow kernel's operand: [group][tile of 8 rows][piece][row][64 bytes], so that a warp's load is contiguous.
constexpr size_t fragment_offset(unsigned row, unsigned group, unsigned byte, unsigned element_bytes,
                                 unsigned row_capacity) {
  const size_t tile = static_cast<size_t>(group) * (row_capacity / 8) + row / 8;
  return tile * (8 * group_size * element_bytes) + byte / 64 * 512 + row % 8 * 64 + byte % 64;
}

// Wide operands and expanded weights: [line of 128 bytes][row][128 bytes], the 16-byte pieces of a line swizzled by the
// row. Any tile of rows is then one contiguous copy, ready for the tensor cores.
inline constexpr int line_bytes = 128;

constexpr size_t swizzled_offset(unsigned row, unsigned group, unsigned byte, unsigned element_bytes,
                                 unsigned row_capacity) {
  const size_t line = group * element_bytes + byte / line_bytes;
  return (line * row_capacity + row) * line_bytes + ((byte % line_bytes) ^ ((row & 7) << 4));
}

// Weights that were not rotated when they were quantized are rotated on their way to bytes, and their inputs with them,
// after these inputs of a group have been negated. The signs spread a constant over half of the group.
constexpr bool negated_before_rotation(unsigned input) {
  const unsigned pairs = input & input >> 1;
  return ((pairs ^ pairs >> 2 ^ pairs >> 5) & 1) != 0;
}

enum class OperandForm : uint8_t {
  halves,  // With a scale per group, or in a long prefill per row.
  bytes,   // The same in signed bytes.
  plain,   // [row][stride] halves, neither rotated nor scaled: a long prefill's `project` does that by whole rows.
};

}  // namespace pergola::cuda
