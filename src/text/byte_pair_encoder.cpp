#include "text/byte_pair_encoder.h"

#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <queue>

#include "core/error.h"
#include "formats/checkpoint.h"
#include "text/utf8.h"

namespace pergola {
namespace {

constexpr size_t short_word = 48;

// GPT-2's alphabet keeps the visible Latin-1 bytes and moves the other 68, in order, to U+0100 and up.
constexpr std::array<int16_t, 256 + 68> alphabet = [] {
  std::array<int16_t, 256 + 68> bytes{};
  bytes.fill(-1);
  int moved = 256;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[visible ? byte : moved++] = byte;
  }
  return bytes;
}();

void append_bytes(std::string& bytes, std::string_view spelling) {
  for (size_t offset = 0; offset < spelling.size();) {
    const size_t start = offset;
    const auto lead = static_cast<uint8_t>(spelling[offset]);
    const auto character = static_cast<size_t>(lead < 0x80 ? spelling[offset++] : read_character(spelling, offset));
    if (character < alphabet.size() && alphabet[character] >= 0) {
      bytes += static_cast<char>(alphabet[character]);
    } else {
      bytes += spelling.substr(start, offset - start);
    }
  }
}

}  // namespace

BytePairEncoder::BytePairEncoder(const Vocabulary& vocabulary)
    : token_table_(std::bit_ceil(2 * vocabulary.tokens.size() + 2), -1),
      merges_(std::bit_ceil(2 * vocabulary.merges.size() + 2)),
      reachable_(vocabulary.tokens.size()) {
  const size_t count = vocabulary.tokens.size();
  std::vector<const std::string*> added(count);
  for (const AddedToken& token : vocabulary.added) {
    if (static_cast<size_t>(token.id) >= count) fail("the added token {} lies outside the vocabulary", token.id);
    added[token.id] = &token.text;
  }

  offsets_.reserve(count + 1);
  offsets_.push_back(0);
  for (size_t id = 0; id < count; ++id) {
    if (added[id] != nullptr) {
      bytes_ += *added[id];
    } else {
      append_bytes(bytes_, vocabulary.tokens[id]);
    }
    offsets_.push_back(static_cast<uint32_t>(bytes_.size()));
  }
  for (Token id = 0; id < size(); ++id) {
    if (added[id] == nullptr && !piece(id).empty()) token_table_[token_slot(piece(id))] = id;
  }
  for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    byte_tokens_[byte] = token_table_[token_slot(std::string(1, static_cast<char>(byte)))];
  }

  std::string joined;
  for (uint32_t rank = 0; rank < vocabulary.merges.size(); ++rank) {
    joined.clear();
    append_bytes(joined, vocabulary.merges[rank].first);
    const size_t split = joined.size();
    append_bytes(joined, vocabulary.merges[rank].second);
    const std::string_view whole = joined;
    const Merge merge{.left = token_table_[token_slot(whole.substr(0, split))],
                      .right = token_table_[token_slot(whole.substr(split))],
                      .rank = rank,
                      .result = token_table_[token_slot(whole)]};
    // A merge into a marker is left out, so that text never turns into one.
    if (merge.left >= 0 && merge.right >= 0 && merge.result >= 0) merges_[merge_slot(merge.left, merge.right)] = merge;
  }
}

size_t BytePairEncoder::token_slot(std::string_view bytes) const {
  const size_t mask = token_table_.size() - 1;
  size_t slot = XXH3_64bits(bytes.data(), bytes.size()) & mask;
  while (token_table_[slot] >= 0 && piece(token_table_[slot]) != bytes) slot = (slot + 1) & mask;
  return slot;
}

size_t BytePairEncoder::merge_slot(Token left, Token right) const {
  const size_t mask = merges_.size() - 1;
  size_t slot = random_bits(left, right) & mask;
  while (merges_[slot].left >= 0 && (merges_[slot].left != left || merges_[slot].right != right)) {
    slot = (slot + 1) & mask;
  }
  return slot;
}

void BytePairEncoder::encode(std::string_view word, std::vector<Token>& tokens) const {
  const Token whole = token_table_[token_slot(word)];
  if (whole >= 0 && reachable_[whole].load(std::memory_order_relaxed) == Reachable::yes) {
    tokens.push_back(whole);
    return;
  }
  const size_t first = tokens.size();
  for (const char byte : word) {
    // SmolLM2 has no token for a few control bytes; its own tokenizer skips them too.
    if (const Token token = byte_tokens_[static_cast<uint8_t>(byte)]; token >= 0) tokens.push_back(token);
  }
  if (word.size() <= short_word) {
    merge_short(tokens, first);
  } else {
    merge_long(tokens, first);
  }
  if (whole >= 0) {
    const bool reached = tokens.size() == first + 1 && tokens.back() == whole;
    reachable_[whole].store(reached ? Reachable::yes : Reachable::no, std::memory_order_relaxed);
  }
}

void BytePairEncoder::merge_short(std::vector<Token>& tokens, size_t first) const {
  Token* word = tokens.data() + first;
  size_t count = tokens.size() - first;
  std::array<const Merge*, short_word> pairs{};
  for (size_t index = 0; index + 1 < count; ++index) pairs[index] = &find_merge(word[index], word[index + 1]);
  while (count > 1) {
    size_t best = 0;
    for (size_t index = 1; index + 1 < count; ++index) {
      if (pairs[index]->rank < pairs[best]->rank) best = index;
    }
    if (pairs[best]->rank == no_rank) break;
    word[best] = pairs[best]->result;
    --count;
    for (size_t index = best + 1; index < count; ++index) {
      word[index] = word[index + 1];
      pairs[index] = pairs[index + 1];
    }
    if (best > 0) pairs[best - 1] = &find_merge(word[best - 1], word[best]);
    if (best + 1 < count) pairs[best] = &find_merge(word[best], word[best + 1]);
  }
  tokens.resize(first + count);
}

// The same merges from a heap over a linked list, for words of any length.
void BytePairEncoder::merge_long(std::vector<Token>& tokens, size_t first) const {
  Token* word = tokens.data() + first;
  const auto count = static_cast<int32_t>(tokens.size() - first);
  std::vector<int32_t> previous(count);
  std::vector<int32_t> next(count);
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> candidates;  // Rank, then position.
  const auto offer = [&](int32_t position) {
    if (position < 0 || next[position] == count) return;
    const uint64_t rank = find_merge(word[position], word[next[position]]).rank;
    if (rank != no_rank) candidates.push(rank << 32 | static_cast<uint32_t>(position));
  };
  for (int32_t position = 0; position < count; ++position) {
    previous[position] = position - 1;
    next[position] = position + 1;
    offer(position);
  }
  while (!candidates.empty()) {
    const uint64_t candidate = candidates.top();
    candidates.pop();
    const auto position = static_cast<int32_t>(candidate);
    const int32_t right = next[position];
    if (word[position] < 0 || right == count) continue;
    const Merge& merge = find_merge(word[position], word[right]);
    if (merge.rank != candidate >> 32) continue;
    word[position] = merge.result;
    word[right] = -1;
    next[position] = next[right];
    if (next[position] < count) previous[next[position]] = position;
    offer(previous[position]);
    offer(position);
  }
  tokens.erase(std::remove(tokens.begin() + static_cast<ptrdiff_t>(first), tokens.end(), -1), tokens.end());
}

}  // namespace pergola
