#pragma once

#include <array>
#include <cstdint>

#include "formats/grids.h"

// GGUF's grids with each weight as an index into a list of levels, so that a whole entry fits 16 bits. The
// sign picks the list's upper half.
namespace pergola::cpu {

using Levels = std::array<int8_t, 16>;

inline constexpr Levels iq1_values = {-1, 0, 1};
// Eight times a value, with the eighth that the sign adds or takes.
inline constexpr Levels iq1_levels = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
inline constexpr Levels iq2_levels = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
inline constexpr Levels iq3_xxs_levels = {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62};
inline constexpr Levels iq3_s_levels = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};

// Nibbles 0, 2, 1 and 3 of an entry are weights 0 to 3. In an entry of eight, each nibble's upper half is the weight
// four places on. One spare entry lets the last be read as a word.
template <typename Entry, size_t Size>
constexpr std::array<uint16_t, Size + 1> index_grid(const std::array<Entry, Size>& grid, const Levels& values) {
  std::array<uint16_t, Size + 1> table = {};
  for (size_t entry = 0; entry < Size; ++entry) {
    for (size_t weight = 0; weight < sizeof(Entry); ++weight) {
      size_t index = 0;
      while (values.at(index) != static_cast<int8_t>(grid[entry] >> (8 * weight))) ++index;
      table[entry] |= index << (weight % 2 * 8 + weight / 2 % 2 * 4 + weight / 4 * 2);
    }
  }
  return table;
}

inline constexpr auto iq1_table = index_grid(iq1_grid, iq1_values);
inline constexpr auto iq2_xxs_table = index_grid(iq2_xxs_grid, iq2_levels);
inline constexpr auto iq2_xs_table = index_grid(iq2_xs_grid, iq2_levels);
inline constexpr auto iq2_s_table = index_grid(iq2_s_grid, iq2_levels);
inline constexpr auto iq3_xxs_table = index_grid(iq3_xxs_grid, iq3_xxs_levels);
inline constexpr auto iq3_s_table = index_grid(iq3_s_grid, iq3_s_levels);

}  // namespace pergola::cpu
