#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/model_config.h"

// The sizes of what sequences keep between steps. They are the same on every back end, so that the planner can count
// them; the order of the bytes inside is each back end's own.
namespace pergola {

inline constexpr int page_tokens = 256;
inline constexpr int max_tree_rows = 16;    // Rows of one sequence in a decode step.
inline constexpr int max_decode_rows = 64;  // Rows of a whole decode step, and outputs of any step.
inline constexpr size_t allocation_alignment = 1024;

// 16 is plain half precision. At 2 to 8 bits, each run of 32 values is rotated by the orthonormal Hadamard matrix and
// stored as codes q with one half-precision scale s, which decode to s * ((2q + 1) / 2^bits - 1).
struct KvFormat {
  int key_bits = 16;
  int value_bits = 16;
};

constexpr size_t kv_vector_bytes(int head_size, int bits) {
  return static_cast<size_t>(head_size) * bits / 8 + (bits == 16 ? 0 : head_size / 32 * 2);
}

// One attention layer's part of one page.
constexpr size_t kv_page_bytes(const AttentionConfig& config, KvFormat format) {
  return (kv_vector_bytes(config.head_size, format.key_bits) + kv_vector_bytes(config.head_size, format.value_bits)) *
         config.kv_head_count * page_tokens;
}

inline constexpr int delta_head_size = 128;
inline constexpr int convolution_taps = 4;

// A value head's committed state: its fp32 matrix, and its own copy of the last inputs to the convolution of q, k and
// v. All zero at the start of a sequence.
inline constexpr size_t delta_state_bytes =
    sizeof(float) * delta_head_size * (delta_head_size + 3 * (convolution_taps - 1));

// A value head's log of the rows that are verified but not yet committed.
inline constexpr size_t delta_log_bytes = size_t{max_tree_rows} * 1808;

// One layer's part of equal records (pages, or slots) that lie `stride` bytes apart in device memory.
struct Strided {
  std::byte* base = nullptr;
  size_t stride = 0;

  constexpr std::byte* at(int index) const { return base + index * stride; }
};

}  // namespace pergola
