#pragma once

#include <array>
#include <cstdint>

#include "formats/tensor_type.h"

// Some GGUF blocks keep the parts of a weight far apart. Panels hold their words in the order of use instead, because
// a processor streams memory at a third of its speed when reads jump back and forth, with or without prefetch hints.
namespace pergola::cpu {

inline constexpr int max_block_words = 64;

// The first line of four weights that needs a word, or -1 for scales. All equal where the file's order will do.
constexpr int first_use(TensorType type, int word) {
  // Of a plane whose runs of `run` words each serve `lines` lines.
  const auto in_plane = [word](int start, int run, int lines) {
    return (word - start) / run * lines + (word - start) % run;
  };
  switch (type) {
      // clang-format off
    case TensorType::q2_k: return word < 4 || word == 20 ? -1 : in_plane(4, 8, 32);
    case TensorType::q3_k: return word < 8 ? word : word < 24 ? in_plane(8, 8, 32) : -1;
    case TensorType::q5_k: return word < 4 ? -1 : word < 12 ? word - 4 : in_plane(12, 8, 16);
    case TensorType::q6_k: return word < 32 ? in_plane(0, 16, 32) : word < 48 ? in_plane(32, 8, 32) : -1;
    default: return 0;
      // clang-format on
  }
}

// Where each of a block's `count` words goes.
constexpr std::array<uint8_t, max_block_words> word_places(TensorType type, int count) {
  std::array<uint8_t, max_block_words> places = {};
  for (int word = 0; word < count; ++word) {
    for (int other = 0; other < count; ++other) {
      const int lead = first_use(type, word) - first_use(type, other);
      if (lead > 0 || (lead == 0 && other < word)) ++places[word];
    }
  }
  return places;
}

}  // namespace pergola::cpu
