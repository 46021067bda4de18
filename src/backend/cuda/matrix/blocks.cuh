#pragma once

#include <bit>

#include "backend/cuda/matrix/packing.h"
#include "backend/cuda/primitives.cuh"
#include "formats/blocks.h"

// The GGUF types. Each `decode` turns 32 consecutive weights of one output, from a block in shared memory, into half
// precision. Most go by way of one byte per weight, which four at a time become halves in two permutes.
namespace pergola::cuda {

using HalfRun = uint32_t[16];

// A block as a unit stores it. Offsets in `body` are the file's, less any header that came before.
struct BlockView {
  const uint8_t* body;
  const uint8_t* header;
  const std::byte* grid;
  int run;  // Which 32 weights of a block of 256.

  template <typename Value>
  __device__ __forceinline__ Value at(int offset) const {
    return *reinterpret_cast<const Value*>(body + offset);
  }
  template <typename Value>
  __device__ __forceinline__ Value in_header(int offset) const {
    return *reinterpret_cast<const Value*>(header + offset);
  }
  template <int count>
  __device__ __forceinline__ void read(int offset, uint32_t (&words)[count]) const {
#pragma unroll
    for (int i = 0; i < count; i += 4) {
      const uint4 piece = at<uint4>(offset + 4 * i);
      words[i] = piece.x, words[i + 1] = piece.y, words[i + 2] = piece.z, words[i + 3] = piece.w;
    }
  }
  __device__ __forceinline__ float scale() const { return __half2float(in_header<__half>(0)); }
};

// weight = (code - zero) * scale + offset, for the four codes in the bytes of a word.
struct Affine {
  __half2 scale;
  __half2 offset;
  __half2 origin;
  uint32_t exponents = 0x64646464;  // 0x6400 + n is the half-precision number 1024 + n.

  __device__ __forceinline__ Affine(__half scale_half, __half offset_half, int zero)
      : scale(__half2half2(scale_half)),
        offset(__half2half2(offset_half)),
        origin(as_halves(0x64006400 + zero * 0x10001)) {}
  __device__ __forceinline__ Affine(__half scale_half, int zero) : Affine(scale_half, __ushort_as_half(0), zero) {}
  __device__ __forceinline__ Affine(float scale_value, int zero) : Affine(__float2half(scale_value), zero) {}

  __device__ __forceinline__ void apply(uint32_t codes, HalfRun& weights, int word) const {
    const __half2 low = as_halves(__byte_perm(codes, exponents, 0x4140));
    const __half2 high = as_halves(__byte_perm(codes, exponents, 0x4342));
    weights[2 * word] = as_word(__hfma2(__hsub2(low, origin), scale, offset));
    weights[2 * word + 1] = as_word(__hfma2(__hsub2(high, origin), scale, offset));
  }
};

inline constexpr uint32_t low_nibbles = 0x0F0F0F0F;

template <TensorType type>
inline constexpr auto looked_up_words =
    std::bit_cast<std::array<uint32_t, 4>>(type == TensorType::mxfp4 ? doubled_fp4_values : iq4_values);

// Word i of the 32 codes that 16 bytes hold as 16 low nibbles, then 16 high ones.
__device__ __forceinline__ uint32_t nibbles(const uint32_t (&words)[4], int i) {
  return words[i % 4] >> (i / 4 * 4) & low_nibbles;
}

// Looks 32 codes up. Half of them go two at a time through a table that pair_table has made, and half through byte
// permutes, since either way alone would be slower than memory.
template <TensorType type>
__device__ __forceinline__ void look_up(const BlockView& block, const uint32_t (&words)[4], __half scale,
                                        HalfRun& weights) {
  const uint32_t table = shared_address(block.grid) + lane_index() % pair_copies * 4;
  const Affine affine(scale, 128);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t address = __dp4a(words[i / 4], uint32_t{4 * pair_copies} << (i % 4 * 8), table);
    weights[i] = as_word(__hmul2(*static_cast<const __half2*>(__cvta_shared_to_generic(address)), affine.scale));
  }
  constexpr auto values = looked_up_words<type>;
  constexpr uint32_t to_unsigned = 0x80808080;
#pragma unroll
  for (int i = 4; i < 8; ++i) {
    const uint32_t within = (words[i / 2] & 0x77777777) >> (i % 2 * 16);
    const uint32_t which = ((words[i / 2] >> 1 & 0x44444444) | 0x32103210) >> (i % 2 * 16);
    affine.apply(permute_bytes(permute_bytes(values[0] ^ to_unsigned, values[1] ^ to_unsigned, within),
                               permute_bytes(values[2] ^ to_unsigned, values[3] ^ to_unsigned, within), which),
                 weights, i);
  }
}

// The 6-bit scale and minimum of a Q4_K or Q5_K run, times the block's own two.
__device__ __forceinline__ Affine scale_and_minimum(const BlockView& block) {
  const uint4 head = block.at<uint4>(0);
  const bool late = block.run >= 4;
  const uint32_t scales = late ? (head.w & low_nibbles) | (head.y >> 2 & 0x30303030) : head.y & 0x3F3F3F3F;
  const uint32_t minima = late ? (head.w >> 4 & low_nibbles) | (head.z >> 2 & 0x30303030) : head.z & 0x3F3F3F3F;
  const uint32_t pair = (permute_bytes(scales, minima, 0x400 + (block.run & 3) * 0x101) & 0x00FF00FF) | 0x64006400;
  const __half2 both = __hmul2(__hsub2(as_halves(pair), as_halves(0x64006400)), as_halves(head.x));
  return {__low2half(both), __hneg(__high2half(both)), 0};
}

// Eight weights of a grid type, negated where `signs` has a bit set.
__device__ __forceinline__ void signed_eight(uint2 codes, uint32_t signs, const Affine& affine, HalfRun& weights,
                                             int eighth) {
  affine.apply(codes.x, weights, 2 * eighth);
  affine.apply(codes.y, weights, 2 * eighth + 1);
  const uint32_t doubled = signs * 0x8001;
#pragma unroll
  for (int i = 0; i < 4; ++i) weights[4 * eighth + i] ^= doubled << (15 - 2 * i) & sign_bits;
}

// Seven signs, and an eighth that makes the count of negatives even.
__device__ __forceinline__ uint32_t with_parity(uint32_t bits) {
  bits &= 127;
  return bits | (__popc(bits) & 1) << 7;
}

__device__ __forceinline__ uint32_t byte_of(uint32_t word, int index) { return __byte_perm(word, 0, 0x4440 + index); }

template <TensorType type>
__device__ __forceinline__ void decode_small_block(const BlockView& block, HalfRun& weights) {
  using enum TensorType;
  if constexpr (type == f16) {
    block.read(0, weights);
  } else if constexpr (type == q8_0) {
    uint32_t words[8];
    block.read(0, words);
    const Affine affine(block.in_header<__half>(0), 128);
#pragma unroll
    for (int i = 0; i < 8; ++i) affine.apply(words[i] ^ 0x80808080, weights, i);
  } else {
    uint32_t words[4];
    block.read(0, words);
    if constexpr (type == iq4_nl) {
      look_up<type>(block, words, block.in_header<__half>(0), weights);
    } else if constexpr (type == mxfp4) {
      const float half_scale = __uint_as_float(block.in_header<uint8_t>(0) << 23) / 2;
      look_up<type>(block, words, __float2half(half_scale), weights);
    } else {
      constexpr bool has_minimum = type == q4_1 || type == q5_1;
      constexpr bool has_fifth_bit = type == q5_0 || type == q5_1;
      const Affine affine = has_minimum ? Affine(block.in_header<__half>(0), block.in_header<__half>(2), 0)
                                        : Affine(block.in_header<__half>(0), has_fifth_bit ? 16 : 8);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        uint32_t codes = nibbles(words, i);
        if constexpr (has_fifth_bit) {
          const uint32_t fifths = block.in_header<uint16_t>((has_minimum ? 4 : 2) + i / 4 * 2) >> (i % 4 * 4) & 15;
          codes |= fifths * 0x02040810 & 0x10101010;
        }
        affine.apply(codes, weights, i);
      }
    }
  }
}

template <TensorType type>
__device__ __forceinline__ void decode_k_block(const BlockView& block, HalfRun& weights) {
  using enum TensorType;
  const int run = block.run;
  const int half = run >> 2;
  const int quarter = run & 3;
  uint32_t low[8];
  uint32_t high[8];
  if constexpr (type == q4_k) {
    block.read(16 + 32 * (run >> 1), low);
    Affine affine = scale_and_minimum(block);
    // High nibbles stay where they are, for 0x5400 + 16n is 64 + n.
    if ((run & 1) != 0) affine.exponents = 0x54545454, affine.origin = as_halves(0x54005400);
#pragma unroll
    for (int i = 0; i < 8; ++i) affine.apply(low[i] & low_nibbles << (4 * (run & 1)), weights, i);
  } else if constexpr (type == q5_k) {
    block.read(48 + 32 * (run >> 1), low);
    block.read(16, high);
    const Affine affine = scale_and_minimum(block);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t fifths = __funnelshift_r(high[i], high[i], run - 4) & 0x10101010;
      affine.apply((low[i] >> (4 * (run & 1)) & low_nibbles) | fifths, weights, i);
    }
  } else if constexpr (type == q6_k) {
    block.read(64 * half + 32 * (run & 1), low);
    block.read(128 + 32 * half, high);
    const char2 scales = block.at<char2>(192 + 2 * run);
    const Affine affines[2] = {{block.scale() * scales.x, 32}, {block.scale() * scales.y, 32}};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t pairs = __funnelshift_r(high[i], high[i], 2 * quarter - 4) & 0x30303030;
      affines[i / 4].apply((low[i] >> (2 * (run & 2)) & low_nibbles) | pairs, weights, i);
    }
  } else {
    block.read((type == q2_k ? 16 : 32) + 32 * half, low);
    if constexpr (type == q3_k) block.read(0, high);
    const auto affine = [&](int which) {
      if constexpr (type == q2_k) {
        const int both = block.at<uint16_t>(2 * run) >> (8 * which);
        const float minimum = __half2float(block.in_header<__half>(2)) * (both >> 4 & 15);
        return Affine(__float2half(block.scale() * (both & 15)), __float2half(-minimum), 0);
      } else {
        const int nibble = block.in_header<uint16_t>(2 * quarter) >> (8 * which + 4 * half) & 15;
        const int pair = block.in_header<uint16_t>(8 + 2 * (run & 1)) >> (8 * which + (run & 6)) & 3;
        return Affine(__half2float(block.in_header<__half>(12)) * (nibble + 16 * pair - 32), 4);
      }
    };
    const Affine affines[2] = {affine(0), affine(1)};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint32_t codes = low[i] >> (2 * quarter) & 0x03030303;
      if constexpr (type == q3_k) codes |= __funnelshift_r(high[i], high[i], run - 2) & 0x04040404;
      affines[i / 4].apply(codes, weights, i);
    }
  }
}

template <TensorType type>
__device__ __forceinline__ void decode_grid_block(const BlockView& block, HalfRun& weights) {
  using enum TensorType;
  const int run = block.run;
  const auto* eights = reinterpret_cast<const uint2*>(block.grid);
  const auto* fours = reinterpret_cast<const uint32_t*>(block.grid);
  const auto odd_scale = [&](uint32_t nibble, float unit) {
    return Affine(block.scale() * unit * static_cast<float>(2 * (nibble & 15) + 1), 0);
  };
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (type == iq2_xxs) {
      const uint2 words = block.at<uint2>(8 * run);
      signed_eight(eights[byte_of(words.x, i)], with_parity(words.y >> (7 * i)), odd_scale(words.y >> 28, 0.125F),
                   weights, i);
    } else if constexpr (type == iq2_xs) {
      const uint2 words = block.at<uint2>(8 * run);
      const uint32_t entry = (i < 2 ? words.x : words.y) >> (i % 2 * 16);
      signed_eight(eights[entry & 511], with_parity(entry >> 9),
                   odd_scale(block.at<uint8_t>(64 + run) >> (i / 2 * 4), 0.125F), weights, i);
    } else if constexpr (type == iq2_s) {
      const uint32_t index =
          byte_of(block.at<uint32_t>(4 * run), i) | (block.at<uint8_t>(64 + run) << (8 - 2 * i) & 0x300);
      signed_eight(eights[index], byte_of(block.at<uint32_t>(32 + 4 * run), i),
                   odd_scale(block.at<uint8_t>(72 + run) >> (i / 2 * 4), 0.125F), weights, i);
    } else if constexpr (type == iq3_xxs) {
      const uint2 words = block.at<uint2>(8 * run);
      const uint32_t indices = i < 2 ? words.x : words.y;
      const uint32_t signs = block.at<uint32_t>(64 + 4 * run);
      signed_eight({fours[byte_of(indices, i % 2 * 2)], fours[byte_of(indices, i % 2 * 2 + 1)]},
                   with_parity(signs >> (7 * i)), odd_scale(signs >> 28, 0.25F), weights, i);
    } else if constexpr (type == iq3_s) {
      const uint32_t indices = block.at<uint32_t>(8 * run + i / 2 * 4);
      const uint32_t ninths = (block.at<uint8_t>(64 + run) >> (i / 2 * 4) & 15) * 0x00204081 & 0x01010101;
      const auto entry = [&](int which) { return fours[permute_bytes(indices, ninths, 0xCC40 + which * 0x11)]; };
      signed_eight({entry(i % 2 * 2), entry(i % 2 * 2 + 1)}, byte_of(block.at<uint32_t>(72 + 4 * run), i),
                   odd_scale(block.at<uint8_t>(104 + run / 2) >> (4 * (run & 1)), 1), weights, i);
    } else {
      // `extra` has three more bits of the index, then the sign of a small shift.
      uint32_t extra;
      float scale;
      if constexpr (type == iq1_s) {
        const uint32_t word = block.at<uint16_t>(32 + 2 * run);
        extra = (word >> (3 * i) & 7) | (word >> 12 & 8);
        scale = block.scale() * static_cast<float>(2 * (word >> 12 & 7) + 1);
      } else {
        const uint2 tail = block.at<uint2>(48);
        const uint32_t bits =
            (tail.x >> 12 & 15) | (tail.x >> 24 & 0xF0) | (tail.y >> 4 & 0xF00) | (tail.y >> 16 & 0xF000);
        const uint32_t step = block.at<uint16_t>(48 + (run & 6)) >> (6 * (run & 1) + i / 2 * 3) & 7;
        extra = block.at<uint16_t>(32 + 2 * run) >> (4 * i);
        scale = __half2float(__ushort_as_half(bits)) * static_cast<float>(2 * step + 1);
      }
      const uint2 codes = eights[byte_of(block.at<uint32_t>(4 * run), i) | (extra & 7) << 8];
      const Affine affine(__float2half(scale), __float2half(scale * ((extra & 8) != 0 ? -0.125F : 0.125F)), 128);
      affine.apply(codes.x ^ 0x80808080, weights, 2 * i);
      affine.apply(codes.y ^ 0x80808080, weights, 2 * i + 1);
    }
  }
}

template <TensorType type>
__device__ __forceinline__ void decode_block(const BlockView& block, HalfRun& weights) {
  if constexpr (packed_block(type).weights == 32) {
    decode_small_block<type>(block, weights);
  } else if constexpr (type == TensorType::iq4_xs) {
    uint32_t words[4];
    block.read(16 * block.run, words);
    const uint2 head = block.in_header<uint2>(0);
    const int step = (head.y >> (4 * block.run) & 15) + (head.x >> (12 + 2 * block.run) & 48) - 32;
    look_up<type>(block, words, __float2half(__low2float(as_halves(head.x)) * step), weights);
  } else if constexpr (grid_bytes(type) != 0) {
    decode_grid_block<type>(block, weights);
  } else {
    decode_k_block<type>(block, weights);
  }
}

}  // namespace pergola::cuda
