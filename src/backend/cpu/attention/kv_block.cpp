#include "backend/cpu/attention/kv_block.h"

namespace pergola::cpu {
namespace {

// Calls visit(dimension, line, column) for each of a token's values.
template <typename Visit>
void for_each_place(const KvBlock& block, unsigned token, const Visit& visit) {
  const unsigned head_size = block.head_size;
  if (block.keys) {
    for (unsigned dimension = 0; dimension < head_size; ++dimension) visit(dimension, dimension, token);
    return;
  }
  for (unsigned first = 0; first < head_size; first += block_tokens) {
    for (unsigned column = 0; column < block_tokens; ++column) visit(first + column, first + token, column);
  }
}

// A code's bits, which may run on into the column's next word.
class Field {
 public:
  Field(const KvBlock& block, unsigned line, unsigned column)
      : low_(reinterpret_cast<uint32_t*>(block.bytes) + size_t{line * block.bits / 32} * block_tokens + column),
        shift_(line * block.bits % 32),
        mask_(((uint64_t{1} << block.bits) - 1) << shift_) {}

  uint16_t get() const { return (words() & mask_) >> shift_; }

  void set(uint64_t code) const {
    const uint64_t both = (words() & ~mask_) | code << shift_;
    low_[0] = static_cast<uint32_t>(both);
    if (straddles()) low_[block_tokens] = both >> 32;
  }

 private:
  bool straddles() const { return mask_ >> 32 != 0; }
  uint64_t words() const { return low_[0] | (straddles() ? uint64_t{low_[block_tokens]} << 32 : 0); }

  uint32_t* low_;
  unsigned shift_;
  uint64_t mask_;
};

uint16_t& half_at(const KvBlock& block, size_t line, size_t column) {
  return reinterpret_cast<uint16_t*>(block.bytes)[line * block_tokens + column];
}

uint16_t& scale_at(const KvBlock& block, int group, int token) {
  return half_at(block, block.head_size * block.bits / 16 + group, token);
}

}  // namespace

void KvBlock::put(int token, const KvVector& vector) const {
  if (bits == 16) {
    for_each_place(*this, token, [&](unsigned dimension, unsigned line, unsigned column) {
      half_at(*this, line, column) = vector.codes[dimension];
    });
    return;
  }
  for_each_place(*this, token, [&](unsigned dimension, unsigned line, unsigned column) {
    Field(*this, line, column).set(vector.codes[dimension]);
  });
  for (int group = 0; group < head_size / kv_group; ++group) scale_at(*this, group, token) = vector.scales[group];
}

void KvBlock::get(int token, KvVector& vector) const {
  for_each_place(*this, token, [&](unsigned dimension, unsigned line, unsigned column) {
    vector.codes[dimension] = bits == 16 ? half_at(*this, line, column) : Field(*this, line, column).get();
  });
  if (bits == 16) return;
  for (int group = 0; group < head_size / kv_group; ++group) vector.scales[group] = scale_at(*this, group, token);
}

KvBlocks::KvBlocks(const AttentionLayer& layer, std::byte* bytes)
    : keys{bytes, layer.config.head_size, layer.format.key_bits, true},
      values{bytes + keys.size(), layer.config.head_size, layer.format.value_bits, false} {}

KvBlocks::KvBlocks(const AttentionLayer& layer, const Run& run, int kv_head, int position)
    : KvBlocks(layer, layer.pages.at(run.pages[position / page_tokens])) {
  const size_t offset = (kv_head * page_tokens + position % page_tokens) / block_tokens * size();
  keys.bytes += offset;
  values.bytes += offset;
}

void KvBlocks::copy_token(int position, const KvBlocks& source, int source_position) const {
  KvVector vector = {};
  source.keys.get(source_position % block_tokens, vector);
  keys.put(position % block_tokens, vector);
  source.values.get(source_position % block_tokens, vector);
  values.put(position % block_tokens, vector);
}

}  // namespace pergola::cpu
