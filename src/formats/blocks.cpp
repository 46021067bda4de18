#include "formats/blocks.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/strings.h"
#include "formats/grids.h"
#include "formats/scalars.h"

namespace pergola {
namespace {

using Block = const uint8_t* __restrict;
using Weights = float* __restrict;

constexpr int field(uint32_t word, int first, int count) {
  return static_cast<int>(word >> first & ((1 << count) - 1));
}
uint16_t word16(Block block, int offset) { return load_unaligned<uint16_t>(block + offset); }
uint32_t word32(Block block, int offset) { return load_unaligned<uint32_t>(block + offset); }
float half(Block block, int offset) { return widen_f16(word16(block, offset)); }

// Sets `count` weights to scale * code(index) + offset.
template <int count, typename Code>
void expand(Weights weights, float scale, const Code& code, float offset = -0.0F) {
  // Unrolled first, the loop would not vectorise.
#pragma GCC unroll 1
  for (int index = 0; index < count; ++index) weights[index] = scale * static_cast<float>(code(index)) + offset;
}

// The same for 32 weights in 16 bytes, low nibbles first: the code is code(nibble, index).
template <typename Code>
void expand_nibbles(Weights weights, Block nibbles, float scale, const Code& code, float offset = -0.0F) {
  expand<16>(weights, scale, [&](int index) { return code(nibbles[index] & 15, index); }, offset);
  expand<16>(weights + 16, scale, [&](int index) { return code(nibbles[index] >> 4, index + 16); }, offset);
}

// The same where a nibble is an index into 16 values.
void expand_lookups(Weights weights, Block nibbles, float scale, const std::array<int8_t, 16>& table) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  const auto packed = load_unaligned<Bytes>(nibbles);
  const auto values = std::bit_cast<Bytes>(table);
#ifdef __clang__  // Which lacks GCC's shuffle by run-time indices.
  const auto look_up = [&](Bytes indices) {
    for (int index = 0; index < 16; ++index) indices[index] = values[indices[index]];
    return indices;
  };
#else
  const auto look_up = [&](Bytes indices) { return __builtin_shuffle(values, indices); };
#endif
  const auto codes = std::bit_cast<std::array<int8_t, 32>>(std::array{look_up(packed & 15), look_up(packed >> 4)});
  expand<32>(weights, scale, [&](int index) { return codes[index]; });
}

// Each bit of an index as the factor 1 or -1.
constexpr auto sign_factors = [] {
  std::array<std::array<int8_t, 8>, 256> table{};
  for (int signs = 0; signs < 256; ++signs) {
    for (int bit = 0; bit < 8; ++bit) table[signs][bit] = field(signs, bit, 1) == 0 ? 1 : -1;
  }
  return table;
}();

// The same for a grid entry's eight bytes, each negated where its bit in `signs` is set.
void expand_grid(Weights weights, float scale, uint64_t entry, int signs) {
  const auto magnitudes = std::bit_cast<std::array<int8_t, 8>>(entry);
  expand<8>(weights, scale,
            [&](int index) { return static_cast<int8_t>(magnitudes[index] * sign_factors[signs][index]); });
}

// Seven stored signs imply an eighth, which makes the number of negative ones even.
int with_parity(int signs) { return signs | (std::popcount(static_cast<unsigned>(signs)) & 1) << 7; }

float odd_multiple(float scale, int code) { return scale * static_cast<float>(2 * code + 1); }

void decode_f32(Block block, Weights weights) { *weights = load_unaligned<float>(block); }
void decode_f16(Block block, Weights weights) { *weights = half(block, 0); }
void decode_bf16(Block block, Weights weights) { *weights = widen_bf16(word16(block, 0)); }

void decode_q4_0(Block block, Weights weights) {
  expand_nibbles(weights, block + 2, half(block, 0), [](int nibble, int) { return nibble - 8; });
}

void decode_q4_1(Block block, Weights weights) {
  expand_nibbles(weights, block + 4, half(block, 0), [](int nibble, int) { return nibble; }, half(block, 2));
}

void decode_q5_0(Block block, Weights weights) {
  const auto code = [high = word32(block, 2)](int nibble, int index) {
    return nibble + 16 * field(high, index, 1) - 16;
  };
  expand_nibbles(weights, block + 6, half(block, 0), code);
}

void decode_q5_1(Block block, Weights weights) {
  const auto code = [high = word32(block, 4)](int nibble, int index) { return nibble + 16 * field(high, index, 1); };
  expand_nibbles(weights, block + 8, half(block, 0), code, half(block, 2));
}

void decode_q8_0(Block block, Weights weights) {
  expand<32>(weights, half(block, 0), [&](int index) { return static_cast<int8_t>(block[2 + index]); });
}

void decode_mxfp4(Block block, Weights weights) {
  // Half of 2^(exponent - 127), which is subnormal for the first two exponents.
  const auto scale = std::bit_cast<float>(block[0] < 2 ? 0x00200000 << block[0] : (block[0] - 1) << 23);
  expand_lookups(weights, block + 1, scale, doubled_fp4_values);
}

void decode_iq4_nl(Block block, Weights weights) { expand_lookups(weights, block + 2, half(block, 0), iq4_values); }

void decode_iq4_xs(Block block, Weights weights) {
  for (int group = 0; group < 8; ++group) {
    const int scale = field(word32(block, 4), 4 * group, 4) + 16 * field(word16(block, 2), 2 * group, 2) - 32;
    expand_lookups(weights + 32 * group, block + 8 + 16 * group, half(block, 0) * static_cast<float>(scale),
                   iq4_values);
  }
}

// Two bits of weight `index` in the 16-weight `group`, from a 64-byte plane.
int bit_pair(Block plane, int group, int index) {
  return field(plane[group / 8 * 32 + group % 2 * 16 + index], group / 2 % 4 * 2, 2);
}

void decode_q2_k(Block block, Weights weights) {
  for (int group = 0; group < 16; ++group) {
    expand<16>(
        weights + 16 * group, half(block, 80) * static_cast<float>(block[group] & 15),
        [&](int index) { return bit_pair(block + 16, group, index); },
        -half(block, 82) * static_cast<float>(block[group] >> 4));
  }
}

void decode_q3_k(Block block, Weights weights) {
  for (int group = 0; group < 16; ++group) {
    const int scale =
        field(block[96 + group % 8], group / 8 * 4, 4) + 16 * field(block[104 + group % 4], group / 4 * 2, 2) - 32;
    expand<16>(weights + 16 * group, half(block, 108) * static_cast<float>(scale), [&](int index) {
      return bit_pair(block + 32, group, index) + 4 * field(block[group % 2 * 16 + index], group / 2, 1) - 4;
    });
  }
}

// Q4_K and Q5_K: eight groups, each with a 6-bit scale and minimum.
template <bool fifth_bit>
void decode_with_minimums(Block block, Weights weights) {
  for (int group = 0; group < 8; ++group) {
    const int scale = group < 4 ? block[4 + group] & 63 : (block[8 + group] & 15) + 16 * (block[group] >> 6);
    const int minimum = group < 4 ? block[8 + group] & 63 : (block[8 + group] >> 4) + 16 * (block[4 + group] >> 6);
    const auto code = [&](int index) {
      const int nibble = field(block[(fifth_bit ? 48 : 16) + group / 2 * 32 + index], group % 2 * 4, 4);
      return fifth_bit ? nibble + 16 * field(block[16 + index], group, 1) : nibble;
    };
    expand<32>(weights + 32 * group, half(block, 0) * static_cast<float>(scale), code,
               -half(block, 2) * static_cast<float>(minimum));
  }
}

void decode_q6_k(Block block, Weights weights) {
  for (int group = 0; group < 16; ++group) {
    const float scale = half(block, 208) * static_cast<float>(static_cast<int8_t>(block[192 + group]));
    expand<16>(weights + 16 * group, scale, [&](int index) {
      const int nibble = field(block[group / 8 * 64 + group % 4 * 16 + index], group / 4 % 2 * 4, 4);
      return nibble + 16 * bit_pair(block + 128, group, index) - 32;
    });
  }
}

// The grid types are decoded in runs of eight weights, four runs to a group.

void decode_iq2_xxs(Block block, Weights weights) {
  for (int run = 0; run < 32; ++run) {
    const uint32_t word = word32(block, 6 + run / 4 * 8);
    expand_grid(weights + 8 * run, odd_multiple(half(block, 0) / 8, field(word, 28, 4)),
                iq2_xxs_grid[block[2 + run / 4 * 8 + run % 4]], with_parity(field(word, run % 4 * 7, 7)));
  }
}

void decode_iq2_xs(Block block, Weights weights) {
  for (int run = 0; run < 32; ++run) {
    const int word = word16(block, 2 + 2 * run);
    expand_grid(weights + 8 * run, odd_multiple(half(block, 0) / 8, field(block[66 + run / 4], run / 2 % 2 * 4, 4)),
                iq2_xs_grid[word & 511], with_parity(word >> 9));
  }
}

void decode_iq2_s(Block block, Weights weights) {
  for (int run = 0; run < 32; ++run) {
    expand_grid(weights + 8 * run, odd_multiple(half(block, 0) / 8, field(block[74 + run / 4], run / 2 % 2 * 4, 4)),
                iq2_s_grid[block[2 + run] + 256 * field(block[66 + run / 4], run % 4 * 2, 2)], block[34 + run]);
  }
}

void decode_iq3_xxs(Block block, Weights weights) {
  for (int run = 0; run < 32; ++run) {
    const uint32_t word = word32(block, 66 + run / 4 * 4);
    const uint64_t entries = iq3_xxs_grid[block[2 + 2 * run]] | uint64_t{iq3_xxs_grid[block[3 + 2 * run]]} << 32;
    expand_grid(weights + 8 * run, odd_multiple(half(block, 0) / 4, field(word, 28, 4)), entries,
                with_parity(field(word, run % 4 * 7, 7)));
  }
}

void decode_iq3_s(Block block, Weights weights) {
  const auto entry = [&](int index) -> uint64_t {
    return iq3_s_grid[block[2 + index] + 256 * field(block[66 + index / 8], index % 8, 1)];
  };
  for (int run = 0; run < 32; ++run) {
    expand_grid(weights + 8 * run, odd_multiple(half(block, 0), field(word32(block, 106), run / 4 * 4, 4)),
                entry(2 * run) | entry(2 * run + 1) << 32, block[74 + run]);
  }
}

void expand_ternary(Weights weights, float scale, int entry, bool shift_down) {
  const auto values = std::bit_cast<std::array<int8_t, 8>>(iq1_grid[entry]);
  expand<8>(weights, scale,
            [&](int index) { return static_cast<float>(values[index]) + (shift_down ? -0.125F : 0.125F); });
}

void decode_iq1_s(Block block, Weights weights) {
  for (int run = 0; run < 32; ++run) {
    const int word = word16(block, 34 + run / 4 * 2);
    expand_ternary(weights + 8 * run, odd_multiple(half(block, 0), field(word, 12, 3)),
                   block[2 + run] + 256 * field(word, run % 4 * 3, 3), word >> 15 != 0);
  }
}

void decode_iq1_m(Block block, Weights weights) {
  const float scale =
      widen_f16(block[49] >> 4 | (block[51] & 0xF0) | (block[53] & 0xF0) << 4 | (block[55] & 0xF0) << 8);
  for (int run = 0; run < 32; ++run) {
    const int high = field(block[32 + run / 2], run % 2 * 4, 4);
    expand_ternary(weights + 8 * run, odd_multiple(scale, field(word16(block, 48 + run / 8 * 2), run / 2 % 4 * 3, 3)),
                   block[run] + 256 * (high & 7), high >> 3 != 0);
  }
}

using RowDecoder = void (*)(Block blocks, Weights weights, size_t weight_count);

template <TensorType type, void (*decode_block)(Block, Weights)>
[[gnu::flatten]] void decode_run(Block blocks, Weights weights, size_t weight_count) {
  constexpr BlockGeometry geometry = block_geometry(type);
  for (size_t index = 0; index < weight_count / geometry.weights; ++index) {
    decode_block(blocks + index * geometry.bytes, weights + index * geometry.weights);
  }
}

// Without FMA, which would round differently.
template <RowDecoder decode>
[[gnu::flatten, gnu::target("avx2")]] void with_avx2(Block blocks, Weights weights, size_t weight_count) {
  decode(blocks, weights, weight_count);
}

struct BlockType {
  TensorType type;
  std::string_view name;
  RowDecoder decode, decode_with_avx2;
};

template <TensorType type, void (*decode_block)(Block, Weights)>
constexpr BlockType describe(std::string_view name) {
  return {type, name, decode_run<type, decode_block>, with_avx2<decode_run<type, decode_block>>};
}

using enum TensorType;
constexpr std::array all_types = {
    describe<f32, decode_f32>("F32"),
    describe<f16, decode_f16>("F16"),
    describe<bf16, decode_bf16>("BF16"),
    describe<q4_0, decode_q4_0>("Q4_0"),
    describe<q4_1, decode_q4_1>("Q4_1"),
    describe<q5_0, decode_q5_0>("Q5_0"),
    describe<q5_1, decode_q5_1>("Q5_1"),
    describe<q8_0, decode_q8_0>("Q8_0"),
    describe<q2_k, decode_q2_k>("Q2_K"),
    describe<q3_k, decode_q3_k>("Q3_K"),
    describe<q4_k, decode_with_minimums<false>>("Q4_K"),
    describe<q5_k, decode_with_minimums<true>>("Q5_K"),
    describe<q6_k, decode_q6_k>("Q6_K"),
    describe<iq1_s, decode_iq1_s>("IQ1_S"),
    describe<iq1_m, decode_iq1_m>("IQ1_M"),
    describe<iq2_xxs, decode_iq2_xxs>("IQ2_XXS"),
    describe<iq2_xs, decode_iq2_xs>("IQ2_XS"),
    describe<iq2_s, decode_iq2_s>("IQ2_S"),
    describe<iq3_xxs, decode_iq3_xxs>("IQ3_XXS"),
    describe<iq3_s, decode_iq3_s>("IQ3_S"),
    describe<iq4_nl, decode_iq4_nl>("IQ4_NL"),
    describe<iq4_xs, decode_iq4_xs>("IQ4_XS"),
    describe<mxfp4, decode_mxfp4>("MXFP4"),
};

}  // namespace

void decode_blocks(TensorType type, const std::byte* blocks, std::span<float> weights) {
  const auto* found = std::ranges::find(all_types, type, &BlockType::type);
  if (found == all_types.end()) fail("{} weights cannot be decoded row by row", tensor_type_name(type));
  const RowDecoder decode = __builtin_cpu_supports("avx2") ? found->decode_with_avx2 : found->decode;
  decode(reinterpret_cast<const uint8_t*>(blocks), weights.data(), weights.size());
}

std::span<const TensorType> block_types() {
  static constexpr auto types = [] {
    std::array<TensorType, all_types.size()> result{};
    std::ranges::transform(all_types, result.begin(), &BlockType::type);
    return result;
  }();
  return types;
}

std::string_view tensor_type_name(TensorType type) {
  const auto* found = std::ranges::find(all_types, type, &BlockType::type);
  return found == all_types.end() ? "EXL3" : found->name;
}

std::optional<TensorType> find_block_type(std::string_view name) {
  const auto* found =
      std::ranges::find(all_types, lower_case(name), [](const BlockType& type) { return lower_case(type.name); });
  return found == all_types.end() ? std::nullopt : std::optional(found->type);
}

}  // namespace pergola
