#pragma once

#include <utility>

#include "backend/cuda/attention/scratch.h"
#include "backend/cuda/primitives.cuh"
#include "backend/cuda/row_layout.h"

// The order of the bytes in a KV page: [keys, values][head][chunk of 64 tokens][slab of 64 dimensions].
//
// A half-precision slab is [token][128 bytes], swizzled, so a plain copy makes it a tile for the tensor cores.
// A quantized slab is [strip of 16 tokens][word][lane], then [token][two scales]. Its unit is the *octet*: one token's
// dimensions o, o + 8 ... o + 56, whose codes fill the same byte of `bits` words, in planes 4, 2 and 1 bits wide. Each
// lane's four octets are the ones that its MMA fragment needs, and no two tokens share a byte.
//
// Whoever writes into a new chunk zeroes the rest of its values, so that masked tokens are always finite.
namespace pergola::cuda {

inline constexpr int slab_width = 64;
inline constexpr int strip_tokens = 16;
inline constexpr int strip_count = chunk_tokens / strip_tokens;

constexpr int slab_bytes(int bits) { return chunk_tokens * static_cast<int>(kv_vector_bytes(slab_width, bits)); }

enum class Side : uint8_t { keys, values };

// The keys or the values of one layer.
struct CacheSide {
  Strided pages;
  int bits = 16;
  int chunk_bytes = 0;
  Side side = Side::keys;

  constexpr std::byte* chunk(int page, int head, int token) const {
    const unsigned index = head * (page_tokens / chunk_tokens) + (token & (page_tokens - 1)) / chunk_tokens;
    return pages.at(page) + index * chunk_bytes;
  }
};

constexpr CacheSide cache_side(const AttentionLayer& layer, Side side) {
  const int slabs = layer.config.head_size / slab_width;
  CacheSide keys = {layer.pages, layer.format.key_bits, slabs * slab_bytes(layer.format.key_bits), Side::keys};
  if (side == Side::keys) return keys;
  return {{keys.chunk(0, layer.config.kv_head_count, 0), layer.pages.stride},
          layer.format.value_bits,
          slabs * slab_bytes(layer.format.value_bits),
          Side::values};
}

// Codes ---------------------------------------------------------------------------------------------------------------

// In registers the planes have fixed slots: 0 to 3, 4 and 5, and 6. Eight-bit codes take a slot each.
__device__ __forceinline__ bool has_slot(int bits, int slot) {
  return (bits & (slot < 4 ? 12 : slot < 6 ? 10 : slot == 6 ? 9 : 8)) != 0;
}
__device__ __forceinline__ int slot_word(int bits, int slot) {
  if (slot < 4 || slot == 7) return slot;
  return slot == 6 ? min(bits & 14, 6) : (bits >= 4 ? slot : slot - 4);
}

// Calls visit(slot, code, rotation, mask) for each field: the slot, rotated left and masked, is part of the code.
template <typename Visit>
__device__ __forceinline__ void for_each_field(int bits, Visit visit) {
  if (bits == 8) {
#pragma unroll
    for (int code = 0; code < 8; ++code) visit(code, code, 0, ~0U);
    return;
  }
#pragma unroll
  for (int width = 4; width > 0; width /= 2) {
    if ((bits & width) == 0) continue;
    const int shift = 8 - (bits & 7 & -width);
    const uint32_t mask = (0x01010101U * ((1 << width) - 1)) << shift;
#pragma unroll
    for (int code = 0; code < 8; ++code) visit(8 - 2 * width + code * width / 8, code, shift - code * width % 8, mask);
  }
}

// Each byte of the slots is an octet. Gives its eight codes, at the top of the same byte.
__device__ __forceinline__ void join_planes(int bits, const uint32_t (&slots)[8], uint32_t (&codes)[8]) {
#pragma unroll
  for (uint32_t& code : codes) code = 0;
  for_each_field(bits, [&](int slot, int code, int rotation, uint32_t mask) {
    codes[code] |= __funnelshift_l(slots[slot], slots[slot], rotation) & mask;
  });
}

// Decodes bytes `byte` and `byte` + 2 of `codes`, with one rounding.
__device__ __forceinline__ uint32_t decode_pair(uint32_t codes, int byte, uint32_t scales, int bits) {
  const __half2 biased = as_halves(__byte_perm(0x64646464, codes, 0x0604 + byte * 0x101));  // 1024 + code
  const __half2 cell_start = __hfma2(biased, __float2half2_rn(1.0F / 128), __float2half2_rn(-9));
  const __half2 half_cell = as_halves((15 - bits) * 0x04000400);  // 2^-bits
  return as_word(__hfma2(cell_start, as_halves(scales), __hmul2_rn(as_halves(scales), half_cell)));
}

// One token at a time -------------------------------------------------------------------------------------------------

struct StoredOctet {
  uint32_t slots[8] = {};  // A byte of codes, or a half-precision value, in each.
  uint32_t scales = 0;     // Of the first four values, and of the last four.
};

// Eight neighbouring lanes hold a slab's octets. Needs the whole warp.
__device__ __forceinline__ StoredOctet encode_octet(const float (&values)[8], int bits) {
  StoredOctet octet;
  if (bits == 16) {
#pragma unroll
    for (int i = 0; i < 8; ++i) octet.slots[i] = __half_as_ushort(__float2half_rn(values[i]));
    return octet;
  }
  __half2 peaks = __floats2half2_rn(magnitude({values[0], values[1], values[2], values[3]}),
                                    magnitude({values[4], values[5], values[6], values[7]}));
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) {
    peaks = __hmax2(peaks, __shfl_xor_sync(whole_warp, peaks, distance));
  }
  octet.scales = as_word(peaks);
  uint32_t codes[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float peak = fmaxf(i < 4 ? __low2float(peaks) : __high2float(peaks), 1e-10F);
    codes[i] = min(__float2uint_rd(fmaf(values[i], __fdividef(128, peak), 128)), 255U);
  }
  for_each_field(bits, [&](int slot, int code, int rotation, uint32_t mask) {
    octet.slots[slot] |= __funnelshift_r(codes[code] & mask, codes[code] & mask, rotation);
  });
  return octet;
}

// Gives its eight halves.
__device__ __forceinline__ uint4 decode_octet(const StoredOctet& octet, int bits) {
  if (bits == 16) {
    const auto pair = [&](int i) { return octet.slots[i] | octet.slots[i + 1] << 16; };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
  uint32_t codes[8];
  join_planes(bits, octet.slots, codes);
  const auto pair = [&](int i) {
    return decode_pair(codes[i] | codes[i + 1] << 16, 0, __byte_perm(octet.scales, 0, i < 4 ? 0x1010 : 0x3232), bits);
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// Where one octet lies. `index` counts the octets of all heads, and `pages` is the sequence's page table.
class OctetPlace {
 public:
  __device__ __forceinline__ OctetPlace(const CacheSide& cache, int head_size, const int32_t* pages, int token,
                                        int index)
      : bits_(cache.bits), line_(token & 7), has_scales_(index % 8 == 0) {
    const int octet = index & 7;
    const int row = token & (chunk_tokens - 1);
    std::byte* slab = cache.chunk(pages[token / page_tokens], index * 8 >> (__ffs(head_size) - 1), token) +
                      (index * 8 & (head_size - 1)) / slab_width * slab_bytes(bits_);
    const int byte = (cache.side == Side::keys ? line_ * 8 + octet : octet * 8 + line_) * 2 + (row >> 3 & 1);
    first_ = slab + (bits_ == 16 ? row * line_bytes + octet * 2 : row / strip_tokens * bits_ * 128 + byte);
    scales_ = reinterpret_cast<uint32_t*>(slab + strip_count * bits_ * 128) + row;
  }

  __device__ __forceinline__ StoredOctet load() const {
    StoredOctet octet;
    if (bits_ == 16) {
#pragma unroll
      for (int i = 0; i < 8; ++i) octet.slots[i] = *half_at(i);
      return octet;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (has_slot(bits_, i)) octet.slots[i] = *byte_at(i);
    }
    octet.scales = *scales_;
    return octet;
  }

  __device__ __forceinline__ void store(const StoredOctet& octet) const {
    if (bits_ == 16) {
#pragma unroll
      for (int i = 0; i < 8; ++i) *half_at(i) = octet.slots[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (has_slot(bits_, i)) *byte_at(i) = octet.slots[i];
    }
    if (has_scales_) *scales_ = octet.scales;
  }

 private:
  __device__ __forceinline__ uint16_t* half_at(int i) const {
    return reinterpret_cast<uint16_t*>(first_ + ((i ^ line_) << 4));
  }
  __device__ __forceinline__ uint8_t* byte_at(int slot) const {
    return reinterpret_cast<uint8_t*>(first_ + slot_word(bits_, slot) * 128);
  }

  std::byte* first_;
  uint32_t* scales_;
  int bits_;
  int line_;
  bool has_scales_;
};

// A strip at a time ---------------------------------------------------------------------------------------------------

// 16 tokens by 16 dimensions as four 8 x 8 matrices, whose rows are tokens for keys, and dimensions for values. They
// are in the order of an MMA's left operand, or of two right ones.
using Fragment = uint32_t[4];
enum class Operand : uint8_t { left, right };

constexpr bool tokens_vary_first(Side side, Operand operand) {
  return (side == Side::keys) == (operand == Operand::left);
}

// A strip of the half of a slab that shares a scale, as left operands.
using Patch = Fragment[2];

template <Side side>
__device__ __forceinline__ void unpack_patch(const std::byte* slab, int strip, int half, int bits, Patch& patch) {
  const int lane = lane_index();
  const auto* words = reinterpret_cast<const uint32_t*>(slab) + strip * bits * 32 + lane;
  // The second half of each plane stands in for the first, so that the half's codes come out as the first four.
  uint32_t slots[8] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (bits == 8) slots[i] = words[(4 * half + i) * 32];
    if (i < 2 && (bits & 4) != 0) slots[i] = words[(2 * half + i) * 32];
  }
  if ((bits & 2) != 0) slots[4] = words[(slot_word(bits, 4) + half) * 32];
  if ((bits & 1) != 0) slots[6] = words[slot_word(bits, 6) * 32] >> (4 * half);
  uint32_t codes[8];
  join_planes(bits, slots, codes);

  const auto* scales = reinterpret_cast<const uint32_t*>(slab) + strip_count * bits * 32 + strip * strip_tokens;
#pragma unroll
  for (int tokens = 0; tokens < 2; ++tokens) {
    uint32_t pair = 0;
    if constexpr (side == Side::keys) {
      pair = as_word(__half2half2(reinterpret_cast<const __half*>(scales + tokens * 8 + lane / 4)[half]));
    } else {
      const uint2 both = reinterpret_cast<const uint2*>(scales)[tokens * 4 + lane % 4];
      pair = __byte_perm(both.x, both.y, half == 0 ? 0x5410 : 0x7632);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int matrix = tokens_vary_first(side, Operand::left) ? i % 2 * 2 + tokens : tokens * 2 + i % 2;
      patch[i / 2][matrix] = decode_pair(codes[i], tokens, pair, bits);
    }
  }
}

// The `index`th 16 dimensions of a strip, from half-precision lines in shared memory.
template <Side side, Operand operand = Operand::left>
__device__ __forceinline__ void load_fragment(uint32_t slab, int strip, int index, Fragment& fragment) {
  const int lane = lane_index();
  const int token = tokens_vary_first(side, operand) ? lane % 16 : lane / 16 * 8 + lane % 8;
  const int piece = 2 * index + (tokens_vary_first(side, operand) ? lane / 16 : lane / 8 % 2);
  const uint32_t address = slab + (strip * strip_tokens + token) * line_bytes + ((piece ^ lane % 8) << 4);
  if constexpr (side == Side::keys) {
    load_matrices(fragment, address);
  } else {
    load_matrices_transposed(fragment, address);
  }
}

// Copies 16 bytes at every `stride` below `bytes`. Written in C++, each copy would compute its whole address afresh.
template <int stride, int... index>
__device__ __forceinline__ void copy_strided(uint32_t destination, const std::byte* source, int bytes,
                                             std::integer_sequence<int, index...>) {
  const auto copy = [&](auto offset) {
    asm volatile(
        "{ .reg .pred inside; setp.gt.s32 inside, %2, %3;\n"
        "@inside cp.async.cg.shared.global [%0 + %3], [%1 + %3], 16; }" ::"r"(destination),
        "l"(source), "r"(bytes), "n"(decltype(offset)::value)
        : "memory");
  };
  (copy(std::integral_constant<int, index * stride>()), ...);
}

template <int threads, int most_bytes>
__device__ __forceinline__ void copy_chunk(uint32_t destination, const std::byte* source, int bytes = most_bytes) {
  const unsigned own = threadIdx.x * 16;
  __builtin_assume(own < threads * 16);
  copy_strided<threads * 16>(destination + own, source + own, bytes - own,
                             std::make_integer_sequence<int, most_bytes / (threads * 16)>());
}

}  // namespace pergola::cuda
