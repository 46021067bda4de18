#include "backend/cpu/attention/kernels.h"

#include <algorithm>

#include "backend/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/attention/kernels.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pergola::cpu::HWY_NAMESPACE {
namespace {

constexpr int line_bytes = block_tokens * sizeof(uint16_t);
constexpr int tile_rows = 6;
constexpr int tile_vectors = lanes == 16 ? 4 : 2;

void position(float* head, const AttentionConfig& config, const float* weight, float epsilon, const float* turns) {
  if (weight != nullptr) rms_normalize(head, weight, config.head_size, epsilon, head);
  const int pairs = config.rotary.dimensions / 2;
  const auto turn = [](float& one, float& other, float cosine, float sine) {
    const float first = one;
    one = first * cosine - other * sine;
    other = other * cosine + first * sine;
  };
  int pair = 0;
  for (; pair + lanes <= pairs; pair += lanes) {
    Floats one = load(head + pair);
    Floats other = load(head + pairs + pair);
    if (config.rotary.adjacent_pairs) hn::LoadInterleaved2(floats, head + 2 * pair, one, other);
    const Floats cosine = load(turns + pair);
    const Floats sine = load(turns + pairs + pair);
    const Floats new_one = one * cosine - other * sine;
    const Floats new_other = other * cosine + one * sine;
    if (config.rotary.adjacent_pairs) {
      hn::StoreInterleaved2(new_one, new_other, floats, head + 2 * pair);
    } else {
      store(new_one, head + pair);
      store(new_other, head + pairs + pair);
    }
  }
  for (; pair < pairs; ++pair) {
    const int one = config.rotary.adjacent_pairs ? 2 * pair : pair;
    turn(head[one], head[one + (config.rotary.adjacent_pairs ? 1 : pairs)], turns[pair], turns[pairs + pair]);
  }
}

void change_basis(float* head, int head_size, int bits, float factor) {
  multiply_by(factor, head, head_size);
  if (bits == 16) return;
  for (int first = 0; first < head_size; first += kv_group) hadamard<kv_group>(head + first);
}

void encode(const float* head, int head_size, int bits, KvVector& vector) {
  const Floats largest_half = splat(65504);
  if (bits == 16) {
    for (int index = 0; index < head_size; index += lanes) {
      store_halves(hn::Clamp(load(head + index), hn::Neg(largest_half), largest_half), &vector.codes[index]);
    }
    return;
  }
  const hn::Rebind<uint16_t, hn::ScalableTag<float>> codes;
  const Floats middle = splat(static_cast<float>(1 << (bits - 1)));
  for (int first = 0; first < head_size; first += kv_group) {
    const Floats largest = hn::Clamp(splat(largest_magnitude<kv_group>(head + first)), splat(0x1p-24F), largest_half);
    const auto scale = hn::DemoteTo(halves, largest);
    vector.scales[first / kv_group] = hn::GetLane(hn::BitCast(codes, scale));
    const Floats inverse = middle / hn::PromoteTo(floats, scale);
    for (int index = first; index < first + kv_group; index += lanes) {
      const Integers code = hn::ConvertTo(integers, hn::MulAdd(load(head + index), inverse, middle));
      store_bytes(hn::DemoteTo(codes, hn::Min(code, hn::Set(integers, (1 << bits) - 1))), codes, &vector.codes[index]);
    }
  }
}

// Lines of a block, decoded as they are read.
struct HalfLines {
  const std::byte* bytes;

  HWY_INLINE void read(int line, int column, Floats (&entries)[tile_vectors]) const {
    const std::byte* source = bytes + line * line_bytes + 2 * column;
    prefetch<2 * tile_vectors * lanes>(source + prefetch_lead);
    PERGOLA_UNROLL
    for (int vector = 0; vector < tile_vectors; ++vector) entries[vector] = load_halves(source + 2 * vector * lanes);
  }
};

struct FloatLines {
  const float* values;

  HWY_INLINE void read(int line, int column, Floats (&entries)[tile_vectors]) const {
    PERGOLA_UNROLL
    for (int vector = 0; vector < tile_vectors; ++vector)
      entries[vector] = load(values + line * block_tokens + column + vector * lanes);
  }
};

template <bool Keys>
struct CodeLines {
  const std::byte* bytes;
  int bits;
  const float* scales;  // [group][token]

  // A code becomes the top of the mantissa of a float in [2, 4), which is then 3 more than its level.
  HWY_INLINE void read(int line, int column, Floats (&entries)[tile_vectors]) const {
    constexpr int word_line_bytes = block_tokens * sizeof(uint32_t);
    const unsigned first_bit = line * bits;
    const unsigned last_bit = first_bit + bits - 1;
    const std::byte* source = bytes + last_bit / 32 * word_line_bytes + 4 * column;
    prefetch<tile_vectors * lanes * 2>(bytes + first_bit * (block_tokens / 8) + column + prefetch_lead);
    const Words rise = hn::Set(words, 31 - last_bit % 32);
    Words codes[tile_vectors];
    PERGOLA_UNROLL
    for (int vector = 0; vector < tile_vectors; ++vector)
      codes[vector] = load_bytes(words, source + vector * vector_bytes) << rise;
    if (first_bit / 32 != last_bit / 32) {
      const Words fall = hn::Set(words, last_bit % 32 + 1);
      PERGOLA_UNROLL
      for (int vector = 0; vector < tile_vectors; ++vector) {
        codes[vector] = codes[vector] | load_bytes(words, source - word_line_bytes + vector * vector_bytes) >> fall;
      }
    }
    const Words mask = hn::Set(words, ((1U << bits) - 1) << (23 - bits));
    const Words rest = hn::Set(words, 0x40000000U | 1U << (22 - bits));
    PERGOLA_UNROLL
    for (int vector = 0; vector < tile_vectors; ++vector) {
      const unsigned first_column = column + vector * lanes;
      const Floats scale = Keys ? load(scales + line / kv_group * block_tokens + first_column)
                                : splat(scales[first_column / kv_group * block_tokens + line]);
      entries[vector] =
          (hn::BitCast(floats, hn::OrAnd(rest, hn::ShiftRight<9>(codes[vector]), mask)) - splat(3)) * scale;
    }
  }
};

// results[row][column] = results[row][column] * carries[row] + the sum over lines of factors[row][line] times the
// line's entry. Without carries the results start from zero.
struct LineProduct {
  const float* factors;
  int factor_stride;
  int line_count;
  float* results;
  int result_stride;
  const float* carries;
};

template <typename Lines, int Rows = tile_rows>
HWY_NOINLINE void multiply_lines(const LineProduct& product, const Lines lines, int row_count) {
  if constexpr (Rows > 1) {
    if (row_count < Rows) return multiply_lines<Lines, Rows - 1>(product, lines, row_count);
  }
  for (int column = 0; column < block_tokens; column += tile_vectors * lanes) {
    Floats sums[Rows][tile_vectors];
    PERGOLA_UNROLL
    for (int index = 0; index < Rows * tile_vectors; ++index) {
      const int row = index / tile_vectors;
      const float* place = product.results + row * product.result_stride + column + index % tile_vectors * lanes;
      sums[row][index % tile_vectors] =
          product.carries != nullptr ? load(place) * splat(product.carries[row]) : splat(0);
    }
    for (int line = 0; line < product.line_count; ++line) {
      Floats entries[tile_vectors];
      lines.read(line, column, entries);
      PERGOLA_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Floats factor = splat(product.factors[row * product.factor_stride + line]);
        PERGOLA_UNROLL
        for (int vector = 0; vector < tile_vectors; ++vector) {
          sums[row][vector] = hn::MulAdd(factor, entries[vector], sums[row][vector]);
        }
      }
    }
    PERGOLA_UNROLL
    for (int index = 0; index < Rows * tile_vectors; ++index) {
      const int row = index / tile_vectors;
      float* place = product.results + row * product.result_stride + column + index % tile_vectors * lanes;
      store(sums[row][index % tile_vectors], place);
    }
  }
}

// For many queries a quantized block is decoded once, into `room`. Its entries are the same to the bit either way.
template <bool Keys>
class BlockReader {
 public:
  BlockReader(const KvBlock& block, int query_count, float* room)
      : block_(block), decoded_(block.bits < 16 && query_count > 3 * tile_rows ? room : nullptr) {
    const int count = block.bits == 16 ? 0 : block.head_size / kv_group * block_tokens;
    for (int index = 0; index < count; index += lanes) store(load_halves(block.scales() + 2 * index), scales_ + index);
    if (decoded_ == nullptr) return;
    for (int first = 0; first < block.head_size; first += block_tokens) {
      const CodeLines<Keys> lines = codes_from(first);
      for (int line = 0; line < block_tokens; ++line) {
        for (int column = 0; column < block_tokens; column += tile_vectors * lanes) {
          Floats entries[tile_vectors];
          lines.read(line, column, entries);
          PERGOLA_UNROLL
          for (int vector = 0; vector < tile_vectors; ++vector, room += lanes) store(entries[vector], room);
        }
      }
    }
  }

  void multiply(const LineProduct& product, int first_line, int row_count) const {
    if (block_.bits == 16) return multiply_lines(product, HalfLines{start_of(first_line)}, row_count);
    if (decoded_ == nullptr) return multiply_lines(product, codes_from(first_line), row_count);
    multiply_lines(product, FloatLines{decoded_ + first_line * block_tokens}, row_count);
  }

 private:
  const std::byte* start_of(int line) const { return block_.bytes + line * block_tokens / 8 * block_.bits; }
  CodeLines<Keys> codes_from(int line) const {
    return {start_of(line), block_.bits, scales_ + line / kv_group * block_tokens};
  }

  HWY_ALIGN float scales_[max_head_size / kv_group * block_tokens];
  const KvBlock& block_;
  const float* decoded_;
};

// Turns a query's scores into weights, and returns the factor by which its earlier sums shrink. Hidden tokens get a
// weight of exactly 0, whatever their keys hold.
HWY_INLINE float weigh(float* scores, int visible, float& peak, float& total) {
  const Floats limit = splat(static_cast<float>(visible));
  Floats peaks = splat(peak);
  PERGOLA_UNROLL
  for (int token = 0; token < block_tokens; token += lanes) {
    peaks = hn::MaskedMaxOr(peaks, hn::Iota(floats, token) < limit, peaks, load(scores + token));
  }
  peaks = hn::MaxOfLanes(floats, peaks);
  Floats sum = splat(0);
  PERGOLA_UNROLL
  for (int token = 0; token < block_tokens; token += lanes) {
    const Floats weight =
        hn::IfThenElseZero(hn::Iota(floats, token) < limit, exponential(load(scores + token) - peaks));
    store(weight, scores + token);
    sum = sum + weight;
  }
  const float carry = hn::GetLane(exponential(splat(peak) - peaks));
  peak = hn::GetLane(peaks);
  total = total * carry + hn::ReduceSum(floats, sum);
  return carry;
}

void attend(AttentionTile& tile, int first, int count, const KvBlocks& blocks) {
  const int head_size = blocks.keys.head_size;
  const BlockReader<true> keys(blocks.keys, count, tile.decoded_keys.data());
  const BlockReader<false> values(blocks.values, count, tile.decoded_values.data());
  for (int query = first; query < first + count; query += tile_rows) {
    const int rows = std::min(tile_rows, first + count - query);
    const int visible = *std::max_element(&tile.visible[query], &tile.visible[query] + rows);
    if (visible == 0) continue;
    HWY_ALIGN float scores[tile_rows * block_tokens];
    float carries[tile_rows];
    keys.multiply({&tile.queries[query * head_size], head_size, head_size, scores, block_tokens, nullptr}, 0, rows);
    for (int row = 0; row < rows; ++row) {
      carries[row] = weigh(scores + row * block_tokens, tile.visible[query + row], tile.peaks[query + row],
                           tile.totals[query + row]);
    }
    for (int dimension = 0; dimension < head_size; dimension += block_tokens) {
      float* sums = &tile.sums[query * head_size + dimension];
      values.multiply({scores, block_tokens, visible, sums, head_size, carries}, dimension, rows);
    }
  }
}

void gate(float* head, const float* gates, int head_size) {
  for (int index = 0; index < head_size; index += lanes)
    store(times_sigmoid(load(head + index), load(gates + index)), head + index);
}

AttentionKernels attention_kernels() { return {position, change_basis, encode, attend, gate}; }

}  // namespace
}  // namespace pergola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pergola::cpu {

HWY_EXPORT(attention_kernels);

AttentionKernels attention_kernels() { return HWY_DYNAMIC_DISPATCH(attention_kernels)(); }

}  // namespace pergola::cpu
#endif
