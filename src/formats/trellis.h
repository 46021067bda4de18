#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "formats/matrix.h"

// The pieces of EXL3, by definition. A trellis is [inputs / 16][outputs / 16] tiles over the padded sizes. A tile is a
// ring of bits, in which each of 256 positions ends a 16-bit window that the codebook turns into a weight.
namespace pergola {

inline constexpr int trellis_tile_side = 16;
inline constexpr int trellis_tile_weights = 256;

constexpr int trellis_tile_bytes(int half_bits) { return 16 * half_bits; }

constexpr bool is_trellis_rate(int half_bits, Codebook codebook) {
  return half_bits >= 2 && half_bits <= 16 && (half_bits % 2 == 0 || (half_bits <= 7 && codebook == Codebook::mul1));
}

// Where in its tile the weight at a position belongs.
constexpr int trellis_input(int position) { return (position & 1) | (position & 2) << 2 | (position >> 2 & 6); }
constexpr int trellis_output(int position) { return (position & 4) << 1 | position >> 5; }

uint16_t trellis_window(const std::byte* tile, int half_bits, int position);

// Each window's weight. All are exact in 16 bits.
std::span<const float, 65536> codebook_values(Codebook codebook);

// Multiplies each run of `width` values, a power of two, by the orthonormal Sylvester matrix, which is its own inverse.
void hadamard_transform(std::span<float> values, int width = hadamard_width);

// The codebook values of an EXL3 matrix as [padded inputs][padded outputs], before rotations and scales.
std::vector<float> decode_trellis(const Matrix& matrix);

// A quantized embedding's row is a run of records: a 16-bit scale, then the symbols of this many weights.
inline constexpr int embedding_record_weights = 256;

constexpr int embedding_record_bytes(int half_bits) { return 2 + 16 * half_bits; }

// `row` holds the records of one token of `matrix`.
void decode_embedding_row(const Matrix& matrix, const std::byte* row, std::span<float> weights);

}  // namespace pergola
