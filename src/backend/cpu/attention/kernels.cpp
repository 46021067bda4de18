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

template <int Bits, bool Keys>
void expand_codes(const KvBlock& block, std::byte* lines) {
  constexpr int word_line_bytes = block_tokens * sizeof(uint32_t);
  const Floats step = splat(2.0F / (1 << Bits));
  const Floats lowest = splat(1.0F / (1 << Bits) - 1);
  for (int first = 0; first < block.head_size; first += kv_group) {
    const std::byte* source = block.bytes + first / kv_group * Bits * word_line_bytes;
    prefetch<Bits * word_line_bytes>(source + far_prefetch);
    for (int column = 0; column < block_tokens; column += lanes) {
      // Keys have a scale for each column, and values one for each line.
      HWY_ALIGN float scales[Keys ? lanes : kv_group];
      const int group = Keys ? first / kv_group : (first / block_tokens * block_tokens + column) / kv_group;
      const int token = Keys ? column : first % block_tokens;
      for (size_t index = 0; index < std::size(scales); index += lanes) {
        store(load_halves(block.scales() + group * line_bytes + (token + index) * sizeof(uint16_t)), scales + index);
      }
      Words packed[Bits];
      PERGOLA_UNROLL
      for (int word = 0; word < Bits; ++word)
        packed[word] = load_bytes(words, source + word * word_line_bytes + 4 * column);
      PERGOLA_UNROLL
      for (int line = 0; line < kv_group; ++line) {
        const int shift = line * Bits % 32;
        Words code = hn::ShiftRightSame(packed[line * Bits / 32], shift);
        if (shift + Bits > 32) code = code | hn::ShiftLeftSame(packed[line * Bits / 32 + 1], 32 - shift);
        const Floats number = hn::ConvertTo(floats, hn::BitCast(integers, code & hn::Set(words, (1U << Bits) - 1)));
        const Floats scale = Keys ? load(scales) : splat(scales[line]);
        store_halves(hn::MulAdd(number, step, lowest) * scale, lines + (first + line) * line_bytes + 2 * column);
      }
    }
  }
}

// The block's lines in half precision.
template <int Bits = 2>
const std::byte* expand(const KvBlock& block, std::byte* room) {
  if constexpr (Bits > 8) {
    return block.bytes;
  } else {
    if (block.bits != Bits) return expand<Bits + 1>(block, room);
    (block.keys ? expand_codes<Bits, true> : expand_codes<Bits, false>)(block, room);
    return room;
  }
}

// results[row][column] = results[row][column] * carries[row] + the sum over lines of factors[row][line] *
// lines[line][column]. Without carries the results start from zero.
struct LineProduct {
  const float* factors;
  int factor_stride;
  const std::byte* lines;
  int line_count;
  float* results;
  int result_stride;
  const float* carries;
};

template <int Rows = tile_rows>
HWY_NOINLINE void multiply_lines(const LineProduct& product, int row_count) {
  if constexpr (Rows > 1) {
    if (row_count < Rows) return multiply_lines<Rows - 1>(product, row_count);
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
    const std::byte* source = product.lines + 2 * column;
    for (int line = 0; line < product.line_count; ++line, source += line_bytes) {
      prefetch<2 * tile_vectors * lanes>(source + far_prefetch);
      Floats entries[tile_vectors];
      PERGOLA_UNROLL
      for (int vector = 0; vector < tile_vectors; ++vector) entries[vector] = load_halves(source + 2 * vector * lanes);
      PERGOLA_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Floats factor = splat(product.factors[row * product.factor_stride + line]);
        PERGOLA_UNROLL
        for (int vector = 0; vector < tile_vectors; ++vector)
          sums[row][vector] = hn::MulAdd(factor, entries[vector], sums[row][vector]);
      }
    }
    PERGOLA_UNROLL
    for (int index = 0; index < Rows * tile_vectors; ++index) {
      const int row = index / tile_vectors;
      store(sums[row][index % tile_vectors],
            product.results + row * product.result_stride + column + index % tile_vectors * lanes);
    }
  }
}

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
  const std::byte* keys = expand(blocks.keys, tile.expanded.data());
  const std::byte* values = expand(blocks.values, tile.expanded.data() + tile.expanded.size() / 2);
  for (int query = first; query < first + count; query += tile_rows) {
    const int rows = std::min(tile_rows, first + count - query);
    const int visible = *std::max_element(&tile.visible[query], &tile.visible[query] + rows);
    if (visible == 0) continue;
    HWY_ALIGN float scores[tile_rows * block_tokens];
    float carries[tile_rows];
    multiply_lines({&tile.queries[query * head_size], head_size, keys, head_size, scores, block_tokens, nullptr}, rows);
    for (int row = 0; row < rows; ++row) {
      carries[row] = weigh(scores + row * block_tokens, tile.visible[query + row], tile.peaks[query + row],
                           tile.totals[query + row]);
    }
    for (int dimension = 0; dimension < head_size; dimension += block_tokens) {
      float* sums = &tile.sums[query * head_size + dimension];
      multiply_lines({scores, block_tokens, values + dimension * line_bytes, visible, sums, head_size, carries}, rows);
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
