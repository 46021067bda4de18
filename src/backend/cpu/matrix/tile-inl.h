// The one matrix kernel, over a format type.
#if defined(PERGOLA_CPU_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PERGOLA_CPU_TILE_INL_H
#undef PERGOLA_CPU_TILE_INL_H
#else
#define PERGOLA_CPU_TILE_INL_H
#endif

#include <algorithm>
#include <cstring>
#include <limits>

#include "backend/cpu/matrix/kernels.h"
#include "backend/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pergola::cpu::HWY_NAMESPACE {

inline constexpr bool has_vnni = HWY_TARGET == HWY_AVX3_DL;

enum class Codes : uint8_t {
  narrow,  // Unsigned bytes below 64, so that four products fit 16 bits.
  full,    // Signed bytes, passed through `full_codes`.
  wide,    // Signed 16-bit integers.
};

// VNNI wants one unsigned operand. Other instruction sets would saturate on it, and move the sign across instead.
inline constexpr int full_zero_point = has_vnni ? 128 : 0;
HWY_INLINE Words full_codes(Words signed_bytes) { return signed_bytes ^ hn::Set(words, 0x01010101U * full_zero_point); }

// A group of weights is scale * (code - zero point) + offset, where only affine formats have the offset.
template <Codes Kind, int Group, bool Affine>
struct Arithmetic {
  static constexpr Codes kind = Kind;
  static constexpr int group = Group;
  static constexpr bool affine = Affine;
  static constexpr int code_bytes = Group * (Kind == Codes::wide ? 2 : 1);
  static constexpr int lines = code_bytes / 4;  // Vectors of codes in a panel's group.

  // A group of prepared activations.
  struct Operand {
    int32_t lines[code_bytes / 4];
    float scale;
    union {
      int32_t start;  // What the zero point takes from the dot product.
      float sum;      // If affine: of the values that the codes stand for.
    };
  };
};

template <Codes Kind, int Group, bool Affine = false>
using ArithmeticOf = Arithmetic<has_vnni && Kind == Codes::narrow ? Codes::full : Kind, Group, Affine>;

// A format is a view of one block of `width` panels side by side. It has:
//   Math, zero_point, width, block (the geometry for one output), direct_rows (see `multiply`),
//   the block's address as its first member,
//   codes(group, line, panel), scale(group, panel), and offset(group, panel) if it is affine.

// Adds the dot products of two lines of weights with their broadcast activations.
template <Codes Kind>
HWY_INLINE Integers add_products(Integers sum, const Words (&weights)[2], const Integers (&values)[2]) {
  if constexpr (Kind == Codes::narrow) {
    const auto pairs =
        hn::SatWidenMulPairwiseAdd(shorts, hn::BitCast(octets, weights[0]), hn::BitCast(signed_octets, values[0])) +
        hn::SatWidenMulPairwiseAdd(shorts, hn::BitCast(octets, weights[1]), hn::BitCast(signed_octets, values[1]));
    return sum + hn::WidenMulPairwiseAdd(integers, pairs, hn::Set(shorts, 1));
  }
  PERGOLA_UNROLL
  for (int line = 0; line < 2; ++line) {
    const auto bytes = hn::BitCast(signed_octets, values[line]);
    if constexpr (Kind == Codes::wide) {
      Integers odd = hn::Zero(integers);
      sum = hn::ReorderWidenMulAccumulate(integers, hn::BitCast(shorts, weights[line]),
                                          hn::BitCast(shorts, values[line]), sum, odd);
      sum = hn::RearrangeToOddPlusEven(sum, odd);
    } else if constexpr (has_vnni) {
      sum = hn::SumOfMulQuadAccumulate(integers, hn::BitCast(octets, weights[line]), bytes, sum);
    } else {
      const auto codes = hn::BitCast(signed_octets, weights[line]);
      const auto pairs = hn::SatWidenMulPairwiseAdd(shorts, hn::BitCast(octets, hn::Abs(codes)),
                                                    hn::IfNegativeThenNegOrUndefIfZero(codes, bytes));
      sum = sum + hn::WidenMulPairwiseAdd(integers, pairs, hn::Set(shorts, 1));
    }
  }
  return sum;
}

struct Tile {
  const std::byte* weights;
  int block_count;
  const std::byte* operand;
  size_t operand_stride;
  float* products;
  size_t product_stride;
  bool resume;    // The products already hold the sums of earlier inputs.
  bool prefetch;  // The weights come from main memory.
};

template <typename Format>
inline constexpr int panel_block_bytes = Format::block.bytes * Format::width * lanes;

// Multiplies `Rows` rows by a run of blocks.
template <typename Format, int Rows>
HWY_NOINLINE void multiply_tile(const Tile& tile) {
  using Math = Format::Math;
  constexpr int width = Format::width;
  constexpr int groups = Format::block.weights / Math::group;
  constexpr int group_bytes = panel_block_bytes<Format> / groups;

  Floats totals[Rows][width];
  PERGOLA_UNROLL
  for (int index = 0; index < Rows * width; ++index) {
    const float* place = tile.products + index / width * tile.product_stride + index % width * lanes;
    totals[index / width][index % width] = tile.resume ? load(place) : hn::Zero(floats);
  }

  const std::byte* weights = tile.weights;
  const std::byte* operand = tile.operand;
  for (int remaining = tile.block_count; remaining > 0; --remaining, weights += panel_block_bytes<Format>) {
    const Format block = {weights};
    for (int group = 0; group < groups; ++group, operand += sizeof(typename Math::Operand)) {
      if (tile.prefetch) prefetch_ahead<group_bytes>(weights + group * group_bytes);
      const typename Math::Operand* rows[Rows];
      Integers sums[Rows][width];
      PERGOLA_UNROLL
      for (int row = 0; row < Rows; ++row) {
        rows[row] = reinterpret_cast<const Math::Operand*>(operand + row * tile.operand_stride);
        PERGOLA_UNROLL
        for (Integers& sum : sums[row]) sum = hn::Set(integers, Math::affine ? 0 : rows[row]->start);
      }
      PERGOLA_UNROLL
      for (int line = 0; line < Math::lines; line += 2) {
        Words codes[width][2];
        PERGOLA_UNROLL
        for (int panel = 0; panel < width; ++panel) {
          codes[panel][0] = block.codes(group, line, panel);
          codes[panel][1] = block.codes(group, line + 1, panel);
        }
        PERGOLA_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Integers values[2] = {hn::Set(integers, rows[row]->lines[line]),
                                      hn::Set(integers, rows[row]->lines[line + 1])};
          PERGOLA_UNROLL
          for (int panel = 0; panel < width; ++panel) {
            sums[row][panel] = add_products<Math::kind>(sums[row][panel], codes[panel], values);
          }
        }
      }
      PERGOLA_UNROLL
      for (int panel = 0; panel < width; ++panel) {
        const Floats scale = block.scale(group, panel);
        PERGOLA_UNROLL
        for (int row = 0; row < Rows; ++row) {
          Floats& total = totals[row][panel];
          total = hn::MulAdd(hn::ConvertTo(floats, sums[row][panel]), scale * splat(rows[row]->scale), total);
          if constexpr (Math::affine) total = hn::MulAdd(block.offset(group, panel), splat(rows[row]->sum), total);
        }
      }
    }
  }

  PERGOLA_UNROLL
  for (int index = 0; index < Rows * width; ++index) {
    store(totals[index / width][index % width],
          tile.products + index / width * tile.product_stride + index % width * lanes);
  }
}

// Covers the rows with tiles of `Rows`, and what is left with smaller ones. Formats that decode as they go have only
// tiles of 4, 2 and 1, for their code is large.
template <typename Format, int Rows>
void multiply_rows(Tile tile, int row_count) {
  for (; row_count >= Rows; row_count -= Rows) {
    multiply_tile<Format, Rows>(tile);
    tile.operand += Rows * tile.operand_stride;
    tile.products += Rows * tile.product_stride;
    tile.prefetch = false;
  }
  if constexpr (Rows > 1) {
    if (row_count > 0)
      multiply_rows<Format, (Format::width == 1 || Rows > 4) ? (Rows > 4 ? 4 : Rows / 2) : Rows - 1>(tile, row_count);
  }
}

// The most rows whose sums for two panels fit the registers.
inline constexpr int wide_tile_rows = lanes == 16 ? 6 : lanes == 8 ? 4 : 2;

// One group of two panels, already decoded: lines of codes, scales, and offsets if there are any.
template <typename Arithmetic>
struct Staged {
  using Math = Arithmetic;
  static constexpr int width = 2;
  static constexpr BlockGeometry block = {Math::group, Math::code_bytes + (Math::affine ? 8 : 4)};

  static constexpr int place(int line, int panel) { return (line * width + panel) * vector_bytes; }

  const std::byte* bytes;
  HWY_INLINE Words codes(int, int line, int panel) const { return load_bytes(words, bytes + place(line, panel)); }
  HWY_INLINE Floats scale(int, int panel) const { return load_bytes(floats, bytes + place(Math::lines, panel)); }
  HWY_INLINE Floats offset(int, int panel) const { return load_bytes(floats, bytes + place(Math::lines + 1, panel)); }
};

// Decodes inputs `first` to `first + count` of the two panels that start at `output`.
using Stager = void (*)(const PackedMatrix& matrix, int output, int first, int count, std::byte* staging);

template <typename Format>
void stage(const PackedMatrix& matrix, int output, int first, int count, std::byte* staging) {
  using Math = Format::Math;
  using Target = Staged<Math>;
  constexpr int groups = Format::block.weights / Math::group;
  constexpr int group_bytes = panel_block_bytes<Format> / groups;
  for (int panel = 0; panel < 2; ++panel) {
    const std::byte* weights = matrix.weights + (output + panel * lanes) * matrix.output_bytes +
                               static_cast<size_t>(first / Format::block.weights) * panel_block_bytes<Format>;
    std::byte* target = staging;
    for (int input = 0; input < count; input += Format::block.weights, weights += panel_block_bytes<Format>) {
      const Format block = {weights};
      for (int group = 0; group < groups; ++group, target += panel_block_bytes<Target>) {
        prefetch_ahead<group_bytes>(weights + group * group_bytes);
        // All loads come before the stores, which the compiler must assume to alias them.
        Words lines[Math::lines + (Math::affine ? 2 : 1)];
        PERGOLA_UNROLL
        for (int line = 0; line < Math::lines; ++line) lines[line] = block.codes(group, line, 0);
        lines[Math::lines] = hn::BitCast(words, block.scale(group, 0));
        if constexpr (Math::affine) lines[Math::lines + 1] = hn::BitCast(words, block.offset(group, 0));
        PERGOLA_UNROLL
        for (int line = 0; line < Math::lines + (Math::affine ? 2 : 1); ++line) {
          store_bytes(lines[line], words, target + Target::place(line, panel));
        }
      }
    }
  }
}

HWY_INLINE Tile tile_of(const MatrixTask& task, int output) {
  return {.weights = task.matrix->weights + output * task.matrix->output_bytes,
          .operand = task.operand,
          .operand_stride = task.matrix->operand_bytes(),
          .products = task.products + output,
          .product_stride = task.product_stride,
          .prefetch = true};
}

// Decodes weights once for all rows. A few rows find them in the first-level cache; for many, longer runs from the
// second level stream better.
template <typename Target>
void multiply_staged(const MatrixTask& task, Stager stager, std::byte* staging) {
  constexpr int largest_block = 256;
  constexpr int bytes_per_largest_block = panel_block_bytes<Target> * (largest_block / Target::block.weights);
  const int budget = task.row_count <= 16 ? 20 << 10 : static_cast<int>(staging_bytes);
  const int chunk = std::max(budget / bytes_per_largest_block, 1) * largest_block;
  const PackedMatrix& matrix = *task.matrix;
  for (int output = task.first_output; output < task.first_output + task.output_count; output += 2 * lanes) {
    Tile tile = tile_of(task, output);
    tile.weights = staging;
    tile.prefetch = false;
    for (int first = 0; first < matrix.padded_inputs; first += chunk) {
      const int count = std::min(chunk, matrix.padded_inputs - first);
      stager(matrix, output, first, count, staging);
      tile.block_count = count / Target::block.weights;
      multiply_rows<Target, wide_tile_rows>(tile, task.row_count);
      tile.operand += tile.block_count * sizeof(typename Target::Math::Operand);
      tile.resume = true;
    }
  }
}

// Up to Format::direct_rows rows decode weights straight into registers, and more go through staging. The sums are
// the same to the bit either way.
template <typename Format>
void multiply(const MatrixTask& task, std::byte* staging) {
  constexpr bool decoded = Format::width == 2;
  if constexpr (decoded || lanes > 4) {
    if (decoded || task.row_count <= Format::direct_rows) {
      for (int output = 0; output < task.output_count; output += Format::width * lanes) {
        Tile tile = tile_of(task, task.first_output + output);
        tile.block_count = task.matrix->padded_inputs / Format::block.weights;
        multiply_rows<Format, decoded ? wide_tile_rows : std::min(Format::direct_rows, 4)>(tile, task.row_count);
      }
      return;
    }
  }
  if constexpr (!decoded) multiply_staged<Staged<typename Format::Math>>(task, &stage<Format>, staging);
}

}  // namespace pergola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
