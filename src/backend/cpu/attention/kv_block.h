#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/backend.h"

namespace pergola::cpu {

inline constexpr int block_tokens = 64;
inline constexpr int max_head_size = 256;
inline constexpr int kv_group = 32;  // Values that share a rotation and a scale.

// A key or a value as it is stored: halves, or codes with a half-precision scale for each group.
struct KvVector {
  std::array<uint16_t, max_head_size> codes;
  std::array<uint16_t, max_head_size / kv_group> scales;
};

// One head's keys or values for block_tokens tokens, as head_size *lines* of 64 columns, over which attention's
// products run. A line of keys is one dimension of all the tokens; a line of values is 64 dimensions of one token.
// Below 16 bits, each column packs every 32 lines' codes into `bits` words, and the scales follow as [group][token].
struct KvBlock {
  std::byte* bytes;
  int head_size;
  int bits;
  bool keys;

  size_t size() const { return kv_vector_bytes(head_size, bits) * block_tokens; }
  const std::byte* scales() const { return bytes + static_cast<size_t>(head_size) * block_tokens * bits / 8; }

  void put(int token, const KvVector& vector) const;
  void get(int token, KvVector& vector) const;
};

struct KvBlocks {
  KvBlock keys;
  KvBlock values;  // They follow the keys.

  KvBlocks(const AttentionLayer& layer, std::byte* bytes);
  // The blocks that hold `position` of a run. A page is [kv head][block].
  KvBlocks(const AttentionLayer& layer, const Run& run, int kv_head, int position);

  size_t size() const { return keys.size() + values.size(); }
  void copy_token(int position, const KvBlocks& source, int source_position) const;
};

}  // namespace pergola::cpu
