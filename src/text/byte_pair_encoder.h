#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/numeric.h"

namespace pergola {

struct Vocabulary;

// The vocabulary's bytes and merges: turns one word into tokens. Safe to share between threads.
class BytePairEncoder {
 public:
  explicit BytePairEncoder(const Vocabulary& vocabulary);

  void encode(std::string_view word, std::vector<Token>& tokens) const;

  int size() const { return static_cast<int>(offsets_.size()) - 1; }
  std::string_view piece(Token token) const {
    return {bytes_.data() + offsets_[token], offsets_[token + 1] - offsets_[token]};
  }

 private:
  static constexpr uint32_t no_rank = UINT32_MAX;

  struct Merge {
    Token left = -1;
    Token right = -1;
    uint32_t rank = no_rank;
    Token result = -1;
  };

  // Whether merging a token's own bytes gives that token, which holds for most, but not all.
  enum class Reachable : uint8_t { unknown, yes, no };

  size_t token_slot(std::string_view bytes) const;
  size_t merge_slot(Token left, Token right) const;
  const Merge& find_merge(Token left, Token right) const { return merges_[merge_slot(left, right)]; }
  void merge_short(std::vector<Token>& tokens, size_t first) const;
  void merge_long(std::vector<Token>& tokens, size_t first) const;

  std::string bytes_;
  std::vector<uint32_t> offsets_;
  std::array<Token, 256> byte_tokens_{};
  std::vector<Token> token_table_;  // Both tables are open-addressed, with a power of two of slots.
  std::vector<Merge> merges_;
  mutable std::vector<std::atomic<Reachable>> reachable_;
};

}  // namespace pergola
