#pragma once

#include <algorithm>
#include <cstddef>

#include "backend/cuda/row_layout.h"
#include "core/numeric.h"
#include "formats/matrix.h"

// How weights lie in GPU memory: in units of one tile of 32 outputs by 128 or 256 inputs, as [band of 8 tiles][inputs]
// [tile], so that a block streams contiguous bytes. The bits are the file's own, reordered; only F32 and BF16 change,
// to half precision.
namespace pergola::cuda {

inline constexpr int tile_outputs = 32;
inline constexpr int band_tiles = 8;

// The last band may be narrower.
constexpr unsigned band_width(unsigned band, unsigned tile_count) {
  return std::min<unsigned>(+band_tiles, tile_count - band * band_tiles);
}

constexpr unsigned unit_index(unsigned tile, unsigned unit, unsigned tile_count, unsigned unit_count) {
  const unsigned band = tile / band_tiles;
  return band * band_tiles * unit_count + unit * band_width(band, tile_count) + tile % band_tiles;
}

// Limits of the matrix kernels that the workspace's size depends on.
inline constexpr int narrow_rows = 16;  // More than this take several batches, each of which decodes the weights.
inline constexpr int max_narrow_blocks = 288;  // In one batch.
inline constexpr int fused_tile = 128;         // The rows and the outputs of a block of the fused kernel.
inline constexpr int wide_tile = 256;          // Both sides of a wide product are padded to this many rows.

// The fused kernel decodes the weights again for each tile of rows. Beyond so many rows, expanding them once is faster.
inline constexpr int fused_rows_against_bytes = 320;
inline constexpr int fused_rows_in_bytes = 768;
inline constexpr int fused_rows_against_halves = 768;

// A unit holds its blocks' bodies row by row, then their headers: the few bytes that would spoil the bodies' alignment.
struct BlockHeader {
  int offset = 0;
  int bytes = 0;
};

constexpr BlockHeader block_header(TensorType type) {
  switch (type) {
      // clang-format off
    case TensorType::f16: case TensorType::q4_k: case TensorType::q5_k: case TensorType::iq1_m: return {0, 0};
    case TensorType::mxfp4: return {0, 1};
    case TensorType::q4_1: return {0, 4};
    case TensorType::q5_0: return {0, 6};
    case TensorType::q5_1: case TensorType::iq4_xs: return {0, 8};
    case TensorType::q2_k: return {80, 4};
    case TensorType::q3_k: return {96, 14};
    case TensorType::q6_k: return {208, 2};
    default: return {0, 2};
      // clang-format on
  }
}

// Half-precision weights count as blocks of 32.
constexpr BlockGeometry packed_block(TensorType type) {
  return type == TensorType::f16 ? BlockGeometry{32, 64} : block_geometry(type);
}

// IQ4 and MXFP4 look up the two weights of a byte, which packing makes neighbours.
constexpr bool looks_up_pairs(TensorType type) {
  return type == TensorType::iq4_nl || type == TensorType::iq4_xs || type == TensorType::mxfp4;
}

// Each entry of their table is repeated, so that at most two lanes meet in a bank.
inline constexpr int pair_copies = 16;

// The lookup table of the IQ types and MXFP4, which kernels keep in shared memory.
constexpr int grid_bytes(TensorType type) {
  switch (type) {
      // clang-format off
    case TensorType::iq3_xxs: return 1024;
    case TensorType::iq3_s: case TensorType::iq2_xxs: return 2048;
    case TensorType::iq2_xs: return 4096;
    case TensorType::iq2_s: return 8192;
    case TensorType::iq1_s: case TensorType::iq1_m: return 16384;
    default: return looks_up_pairs(type) ? 256 * pair_copies * 4 : 0;
      // clang-format on
  }
}

struct PackedShape {
  TensorType type = TensorType::f16;
  Codebook codebook = Codebook::mul1;
  int half_bits = 0;
  int outputs = 0;
  int inputs = 0;

  constexpr bool rotated() const { return type == TensorType::exl3; }
  constexpr bool sums_bytes() const { return rotated() && codebook == Codebook::mul1; }
  constexpr int padded_outputs() const { return round_up(outputs, group_size); }
  constexpr int tile_count() const { return divide_up(rotated() ? padded_outputs() : outputs, tile_outputs); }
  constexpr int group_count() const { return divide_up(inputs, group_size); }
  constexpr int unit_groups() const { return !rotated() && packed_block(type).weights == 256 ? 2 : 1; }
  constexpr int unit_count() const { return group_count() / unit_groups(); }
  constexpr int unit_bytes() const {
    const int weights = tile_outputs * group_size * unit_groups();
    return rotated() ? weights * half_bits / 16 : weights / packed_block(type).weights * packed_block(type).bytes;
  }
  constexpr size_t weight_bytes() const { return static_cast<size_t>(tile_count()) * unit_count() * unit_bytes(); }
  // EXL3's input scales, then its output scales, in half precision.
  constexpr int input_scale_count() const { return rotated() ? group_count() * group_size : 0; }
  constexpr int output_scale_count() const { return rotated() ? padded_outputs() : 0; }

  // Whether its own error dwarfs that of 8-bit arithmetic: 7% or more of the output, against 1.3%.
  constexpr bool coarse() const {
    return rotated() ? half_bits <= 8 : 16 * packed_block(type).bytes <= 9 * packed_block(type).weights;
  }
  // Quantized weights other than mul1 need a scale for each output to become bytes.
  constexpr int peak_count() const {
    const bool fine = type == TensorType::f16 || type == TensorType::q8_0 || (rotated() && !coarse());
    return fine || sums_bytes() ? 0 : padded_outputs();
  }
};

inline PackedShape packed_shape(const Matrix& matrix) {
  const bool plain = block_geometry(matrix.type).weights == 1;
  return {plain ? TensorType::f16 : matrix.type, matrix.codebook, matrix.half_bits, matrix.outputs, matrix.inputs};
}

// In an EXL3 unit a lane has 2 * half_bits words, which it reads this many at a time: [chunk][lane][word].
constexpr int trellis_chunk_words(int half_bits) { return half_bits % 2 == 0 ? 4 : 2; }

}  // namespace pergola::cuda
