#pragma once

#include <utility>

#include "backend/cuda/matrix/packing.h"
#include "backend/cuda/primitives.cuh"

namespace pergola::cuda {

// One lane's share of an EXL3 unit. 32 consecutive positions of a trellis tile are two whole columns, so lane (g, t)
// takes four such runs: outputs g and g + 8 of both 16-wide tiles, for inputs 32t to 32t + 31. Every shift is then a
// constant, and the windows come out in the order of the tensor cores' wide operand.
template <int half_bits>
class Trellis {
 public:
  __device__ __forceinline__ Trellis(const std::byte* unit, CodebookHash hash) : hash_(hash) {
    if constexpr (trellis_chunk_words(half_bits) == 4) {
#pragma unroll
      for (int i = 0; i < half_bits / 2; ++i) {
        *reinterpret_cast<uint4*>(words_ + 4 * i) = reinterpret_cast<const uint4*>(unit)[i * 32 + lane_index()];
      }
    } else {
#pragma unroll
      for (int i = 0; i < half_bits; ++i) {
        *reinterpret_cast<uint2*>(words_ + 2 * i) = reinterpret_cast<const uint2*>(unit)[i * 32 + lane_index()];
      }
    }
  }

  // hashes[h][i] belongs to output 16 * tile + 8h + g and input 32t + 16 * part + i. Needs the whole warp.
  __device__ __forceinline__ void hashes(int tile, int part, uint32_t (&result)[2][16]) const {
    // The run's bits, most significant first, behind the 16 that come before them in the ring.
    uint32_t stream[run_words + 2] = {};
    const int first = (2 * tile + part) * half_bits;
#pragma unroll
    for (int i = 0; i < run_words; ++i) stream[i + 1] = word_ending_at(first + 2 * i + 2);
    stream[0] = __shfl_sync(whole_warp, word_ending_at(first + half_bits), lane_index() - 4);
    hash_all(stream, result, std::make_integer_sequence<int, 32>());
  }

  // The same for both tiles.
  __device__ __forceinline__ void hashes(int part, uint32_t (&result)[2][2][16]) const {
    hashes(0, part, result[0]);
    hashes(1, part, result[1]);
  }

 private:
  static constexpr int run_words = (half_bits + 1) / 2;

  // The 32 bits before the lane's 16-bit half number `end`; zero outside the lane's words.
  __device__ __forceinline__ uint32_t word_ending_at(int end) const {
    if (end % 2 == 0) return words_[end / 2 - 1];
    return __funnelshift_l(end / 2 < 2 * half_bits ? words_[end / 2] : 0, end > 1 ? words_[end / 2 - 1] : 0, 16);
  }

  static constexpr int window_end(int position) { return (64 + (position + 1) * half_bits) / 2; }

  // Each window's first byte is the second of an earlier one, which also has zeros to offer.
  static constexpr bool overlap_by_bytes = 16 % half_bits == 0;

  // Where the register ends from which a window is cut. Windows a whole number of bytes apart share one shifted
  // register by threes, so that most cost a single byte permute.
  static constexpr int register_end(int position) {
    const int end = window_end(position);
    if (overlap_by_bytes) return round_up(end - end % 8, 32) + end % 8;
    if (end % 8 == 0) return end % 32 == 8 ? end : round_up(end, 32);
    int first = 0;
    while (window_end(first) % 8 != end % 8) ++first;
    return end + 16 - (end - window_end(first)) % 24;
  }

  template <int position>
  __device__ __forceinline__ static uint32_t window(const uint32_t (&stream)[run_words + 2]) {
    constexpr int end = register_end(position);
    constexpr int shift = end - window_end(position);
    uint32_t bits = stream[end / 32 - 1];
    if constexpr (end % 32 != 0) bits = __funnelshift_l(stream[end / 32], bits, end % 32);
    if constexpr (shift == 24) return permute_bytes(bits, window<position - 16 / half_bits>(stream), 0x6643);
    if constexpr (shift == 8) return __byte_perm(bits, 0, 0x4421);
    return shift == 0 ? bits & 0xFFFF : bits >> 16;
  }

  template <int... positions>
  __device__ __forceinline__ void hash_all(const uint32_t (&stream)[run_words + 2], uint32_t (&result)[2][16],
                                           std::integer_sequence<int, positions...>) const {
    ((result[positions >> 2 & 1][(positions & 1) | (positions & 2) << 2 | (positions >> 2 & 6)] =
          window<positions>(stream) * hash_.multiplier + hash_.addend),
     ...);
  }

  alignas(16) uint32_t words_[2 * half_bits];
  CodebookHash hash_;
};

// The two halves whose sum is an mcg or 3inst weight.
__device__ __forceinline__ uint32_t summands_of(uint32_t hash) {
  uint32_t masked;  // (hash & 0x8FFF8FFF) ^ 0x3B603B60, which the compiler would make two instructions.
  asm("lop3.b32 %0, %1, 0x8FFF8FFF, 0x3B603B60, 0x6A;" : "=r"(masked) : "r"(hash));
  return masked;
}

// The weights of two hashes, in half precision.
template <bool mul1>
__device__ __forceinline__ uint32_t codebook_pair(uint32_t first, uint32_t second) {
  if constexpr (mul1) {
    // 0x6400 + n is the half-precision number 1024 + n.
    const uint32_t sums = __dp4a(first, 0x01010101U, 0x64006400U + (__dp4a(second, 0x01010101U, 0U) << 16));
    return as_word(__hfma2(as_halves(sums), as_halves(0x1EEE1EEE), as_halves(0xC931C931)));
  } else {
    first = summands_of(first);
    second = summands_of(second);
    return as_word(
        __hadd2(as_halves(__byte_perm(first, second, 0x5410)), as_halves(__byte_perm(first, second, 0x7632))));
  }
}

}  // namespace pergola::cuda
