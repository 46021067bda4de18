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
#include "core/numeric.h"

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

// Formats whose lines share work have `two_lines` in place of `codes`.
template <typename Format>
HWY_INLINE void decode_lines(const Format& block, int group, int line, int panel, Words* lines) {
  if constexpr (requires { &Format::two_lines; }) {
    block.two_lines(group, line / 2, lines);
  } else {
    lines[0] = block.codes(group, line, panel);
    lines[1] = block.codes(group, line + 1, panel);
  }
}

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

// Without this GCC puts off a chain of integer additions until its end, and spills all the terms.
HWY_INLINE void pin([[maybe_unused]] Integers& sum) {
#if HWY_ARCH_X86 && HWY_TARGET != HWY_AVX3_DL
  asm("" : "+x"(sum.raw));
#endif
}

struct Tile {
  const std::byte* weights;
  int block_count;
  const std::byte* operand;
  size_t operand_stride;
  float* products;
  size_t product_stride;
  bool resume;  // The products already hold the sums of earlier inputs.
  // Weights to fetch from main memory on the way, if any, and how far to move on through them with each two lines.
  const std::byte* ahead;
  int ahead_step;
};

template <typename Format>
inline constexpr int panel_block_bytes = Format::block.bytes * Format::width * lanes;

// How many times the inner loop turns for a block, and the bytes of weights that a turn uses up.
template <typename Format>
inline constexpr int block_turns = Format::block.weights / Format::Math::group * Format::Math::lines / 2;
template <typename Format>
inline constexpr int turn_bytes = divide_up(panel_block_bytes<Format>, block_turns<Format>);

// The running sums of `Rows` rows, through one group after another.
template <typename Format, int Rows, bool Prefetches>
struct TileSums {
  using Math = Format::Math;
  static constexpr int width = Format::width;

  const Tile& tile;
  const std::byte* operand = tile.operand;
  const std::byte* ahead = tile.ahead;
  Floats totals[Rows][width] = {};

  HWY_INLINE float* place(int row, int panel) const {
    return tile.products + row * tile.product_stride + panel * lanes;
  }
  HWY_INLINE const Math::Operand& activations(int row) const {
    return *reinterpret_cast<const Math::Operand*>(operand + row * tile.operand_stride);
  }

  HWY_INLINE void add_lines(const Format& block, int group, int line, Integers (&sums)[Rows][width]) {
    if constexpr (Prefetches) {
      prefetch<turn_bytes<Format>>(ahead);
      ahead += tile.ahead_step;
    }
    Words codes[width][2];
    PERGOLA_UNROLL
    for (int panel = 0; panel < width; ++panel) decode_lines(block, group, line, panel, codes[panel]);
    PERGOLA_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const int32_t* lines = activations(row).lines + line;
      const Integers values[2] = {hn::Set(integers, lines[0]), hn::Set(integers, lines[1])};
      PERGOLA_UNROLL
      for (int panel = 0; panel < width; ++panel) {
        sums[row][panel] = add_products<Math::kind>(sums[row][panel], codes[panel], values);
        pin(sums[row][panel]);
      }
    }
  }

  HWY_INLINE void add_group(const Format& block, int group) {
    Integers sums[Rows][width];
    PERGOLA_UNROLL
    for (int index = 0; index < Rows * width; ++index) {
      sums[index / width][index % width] = hn::Set(integers, Math::affine ? 0 : activations(index / width).start);
    }
    PERGOLA_UNROLL
    for (int line = 0; line < Math::lines; line += 2) add_lines(block, group, line, sums);
    PERGOLA_UNROLL
    for (int panel = 0; panel < width; ++panel) {
      const Floats scale = block.scale(group, panel);
      PERGOLA_UNROLL
      for (int row = 0; row < Rows; ++row) {
        Floats& total = totals[row][panel];
        total = hn::MulAdd(hn::ConvertTo(floats, sums[row][panel]), scale * splat(activations(row).scale), total);
        if constexpr (Math::affine) total = hn::MulAdd(block.offset(group, panel), splat(activations(row).sum), total);
      }
    }
    operand += sizeof(typename Math::Operand);
  }
};

// Multiplies `Rows` rows by a run of blocks.
template <typename Format, int Rows, bool Prefetches>
HWY_NOINLINE void multiply_tile(const Tile& tile) {
  constexpr int width = Format::width;
  constexpr int groups = Format::block.weights / Format::Math::group;
  TileSums<Format, Rows, Prefetches> sums = {tile};
  PERGOLA_UNROLL
  for (int index = 0; index < Rows * width; ++index) {
    if (tile.resume) sums.totals[index / width][index % width] = load(sums.place(index / width, index % width));
  }
  for (int index = 0; index < tile.block_count; ++index) {
    const Format block = {tile.weights + static_cast<size_t>(index) * panel_block_bytes<Format>};
    // For one row, finding a group's fields would take as long as using them.
    if constexpr (Rows == 1 && Format::direct_rows > 1) {
      PERGOLA_UNROLL
      for (int group = 0; group < groups; ++group) sums.add_group(block, group);
    } else if constexpr (groups > 1 && Format::direct_rows > 1) {
      for (int pair = 0; pair < groups / 2; ++pair) {
        sums.add_group(block, 2 * pair);
        sums.add_group(block, 2 * pair + 1);
      }
    } else {
      for (int group = 0; group < groups; ++group) sums.add_group(block, group);
    }
  }
  PERGOLA_UNROLL
  for (int index = 0; index < Rows * width; ++index) {
    store(sums.totals[index / width][index % width], sums.place(index / width, index % width));
  }
}

// Covers the rows with tiles of `Rows`, and what is left with smaller ones. Each prefetches its share of `ahead`,
// so that memory is busy all the time.
template <typename Format, int Rows, bool Prefetches>
void multiply_rows(Tile tile, int row_count, int all_rows) {
  tile.ahead_step = divide_up(turn_bytes<Format> * Rows, all_rows);
  for (; row_count >= Rows; row_count -= Rows) {
    multiply_tile<Format, Rows, Prefetches>(tile);
    tile.operand += Rows * tile.operand_stride;
    tile.products += Rows * tile.product_stride;
    if constexpr (Prefetches) tile.ahead += tile.block_count * block_turns<Format> * tile.ahead_step;
  }
  if constexpr (Rows > 1) {
    if (row_count > 0) multiply_rows<Format, Rows - 1, Prefetches>(tile, row_count, all_rows);
  }
}

// The most rows whose sums for two panels fit the registers.
inline constexpr int max_tile_rows = lanes == 16 ? 6 : lanes == 8 ? 4 : 2;

// One group of two panels, already decoded: lines of codes, scales, and offsets if there are any.
template <typename Arithmetic>
struct Staged {
  using Math = Arithmetic;
  static constexpr int width = 2;
  static constexpr int direct_rows = 0;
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
        prefetch<group_bytes>(weights + group * group_bytes + prefetch_lead);
        // All loads come before the stores, which the compiler must assume to alias them.
        Words lines[Math::lines + (Math::affine ? 2 : 1)];
        PERGOLA_UNROLL
        for (int line = 0; line < Math::lines; line += 2) decode_lines(block, group, line, 0, lines + line);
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
          .product_stride = task.product_stride};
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
    for (int first = 0; first < matrix.padded_inputs; first += chunk) {
      const int count = std::min(chunk, matrix.padded_inputs - first);
      stager(matrix, output, first, count, staging);
      tile.block_count = count / Target::block.weights;
      multiply_rows<Target, max_tile_rows, false>(tile, task.row_count, task.row_count);
      tile.operand += tile.block_count * sizeof(typename Target::Math::Operand);
      tile.resume = true;
    }
  }
}

// Up to Format::direct_rows rows decode weights straight into registers, and more go through staging. The sums are
// the same to the bit either way. The baseline instruction set always stages, to spare compile time.
template <typename Format>
void multiply(const MatrixTask& task, std::byte* staging) {
  constexpr bool decoded = Format::width == 2;
  constexpr int tile_rows = std::min(Format::direct_rows, max_tile_rows);
  if constexpr (!decoded) {
    if (lanes == 4 || task.row_count > Format::direct_rows) {
      return multiply_staged<Staged<typename Format::Math>>(task, &stage<Format>, staging);
    }
  }
  if constexpr (decoded || lanes > 4) {
    // When arithmetic is the limit and not memory, hints fetch the next panel while this one is worked on.
    const bool starved = task.row_count * Format::block.weights <= 2 * Format::block.bytes;
    const size_t lead = starved ? prefetch_lead : task.matrix->output_bytes * Format::width * lanes;
    for (int output = 0; output < task.output_count; output += Format::width * lanes) {
      Tile tile = tile_of(task, task.first_output + output);
      tile.block_count = task.matrix->padded_inputs / Format::block.weights;
      tile.ahead = tile.weights + lead;
      if constexpr (decoded) {
        if (task.row_count > Format::direct_rows) {
          multiply_rows<Format, tile_rows, false>(tile, task.row_count, task.row_count);
          continue;
        }
      }
      multiply_rows<Format, tile_rows, true>(tile, task.row_count, task.row_count);
    }
  }
}

}  // namespace pergola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
