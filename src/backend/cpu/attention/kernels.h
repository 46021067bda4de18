#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/cpu/attention/kv_block.h"

namespace pergola::cpu {

// The most queries of one KV head that pass over its blocks together.
inline constexpr int max_tile_queries = 96;

// Softmax attention under way, in one thread. Each query's arithmetic is its own, whichever others are beside it.
struct alignas(64) AttentionTile {
  std::array<float, size_t{max_tile_queries} * max_head_size> queries;  // [query][head_size]
  std::array<float, size_t{max_tile_queries} * max_head_size> sums;     // Of weight * value.
  std::array<float, max_tile_queries> peaks;   // The greatest scores, to which the weights are relative.
  std::array<float, max_tile_queries> totals;  // Of the weights.
  std::array<int, max_tile_queries> visible;   // How many tokens of the next block each query sees.

  std::array<float, size_t{max_head_size} * block_tokens> decoded_keys, decoded_values;
  // A pair of blocks, with a tree's rows in the order of one path.
  std::array<std::byte, 2 * kv_vector_bytes(max_head_size, 16) * block_tokens> reordered;
};

struct AttentionKernels {
  // Norms a head's query or key if there is a weight, then turns it by `turns`: cosines, and then sines.
  void (*position)(float* head, const AttentionConfig& config, const float* weight, float epsilon, const float* turns);
  // Multiplies by `factor` and then, if `bits` stores rotated vectors, goes into or out of that basis.
  void (*change_basis)(float* head, int head_size, int bits, float factor);
  // From a vector in the stored basis.
  void (*encode)(const float* head, int head_size, int bits, KvVector& vector);
  // Takes queries `first` to `first + count` through one more pair of blocks.
  void (*attend)(AttentionTile& tile, int first, int count, const KvBlocks& blocks);
  // head *= sigmoid(gate).
  void (*gate)(float* head, const float* gate, int head_size);
};

AttentionKernels attention_kernels();

}  // namespace pergola::cpu
