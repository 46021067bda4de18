#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/tensor_type.h"

namespace pergola::cuda {

// Activations are rotated and scaled in groups of this many, a warp to a group.
inline constexpr int group_size = hadamard_width;
inline constexpr int max_hidden_groups = 64;

// Both sides of a matrix product are stored as [line of 128 bytes][row][128 bytes], with the 16-byte pieces of each
// line swizzled by the row. Any tile of rows is then one contiguous copy, ready for the tensor cores.
inline constexpr int line_bytes = 128;

constexpr size_t swizzled_offset(int row, int byte, int row_capacity) {
  return (static_cast<size_t>(byte / line_bytes) * row_capacity + row) * line_bytes +
         (byte % line_bytes ^ (row & 7) << 4);
}

enum class OperandForm : uint8_t {
  halves,  // Swizzled, with a scale per group.
  bytes,   // The same in signed bytes, for EXL3's mul1 codebook.
  plain,   // [row][stride] halves, neither rotated nor scaled: a long prefill's `project` does that by whole rows.
};

}  // namespace pergola::cuda
