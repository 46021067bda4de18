#pragma once

#include <type_traits>

#include "backend/cuda/matrix/blocks.cuh"
#include "backend/cuda/matrix/trellis.cuh"

// A weight format, as the matrix kernels see it, is a view of one group of a unit in shared memory with
//
//   void halves(int tile, HalfRun (&weights)[2]) const
//
// which gives lane (g, t) inputs 32t to 32t + 31 of outputs 16 * tile + g and + 8. Where its `shape` sums bytes, it
// also has Trellis's `hashes`.
namespace pergola::cuda {

struct UnitGroup {
  const std::byte* unit;
  const std::byte* grid;
  int group;  // Within the unit.
  CodebookHash hash;
};

template <TensorType type>
struct BlockFormat {
  static constexpr PackedShape shape = {type};
  UnitGroup source;

  __device__ __forceinline__ explicit BlockFormat(const UnitGroup& group) : source(group) {}

  __device__ __forceinline__ void halves(int tile, HalfRun (&weights)[2]) const {
    constexpr int row_blocks = packed_block(type).weights == 32 ? 4 : 1;
    constexpr int header_bytes = block_header(type).bytes;
    constexpr int body_bytes = packed_block(type).bytes - header_bytes;
    const auto* bodies = reinterpret_cast<const uint8_t*>(source.unit);
    const uint8_t* headers = bodies + tile_outputs * row_blocks * body_bytes;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int block = (16 * tile + 8 * i) * row_blocks + (row_blocks == 4 ? lane_index() : lane_index() / 4);
      const int run = 4 * source.group + (lane_index() & 3);
      decode_block<type>({bodies + block * body_bytes, headers + block * header_bytes, source.grid, run}, weights[i]);
    }
  }
};

template <int half_bits, bool mul1>
struct TrellisFormat : Trellis<half_bits> {
  static constexpr PackedShape shape = {TensorType::exl3, mul1 ? Codebook::mul1 : Codebook::mcg, half_bits};

  __device__ __forceinline__ explicit TrellisFormat(const UnitGroup& group)
      : Trellis<half_bits>(group.unit, mul1 ? codebook_hash(Codebook::mul1) : group.hash) {}

  __device__ __forceinline__ void halves(int tile, HalfRun (&weights)[2]) const {
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      uint32_t hashes[2][16];
      this->hashes(tile, part, hashes);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        weights[i / 8][8 * part + i % 8] = codebook_pair<mul1>(hashes[i / 8][i % 8 * 2], hashes[i / 8][i % 8 * 2 + 1]);
      }
    }
  }
};

// A mul1 weight as a signed byte is (the sum of its hash's bytes - 509) / 4, rounded down, which never overflows.
inline constexpr float mul1_byte_scale = 4 * mul1_slope;

__device__ __forceinline__ uint32_t mul1_bytes(const uint32_t* hashes) {
  // Times 64, the quarter of the sum lands in the second byte.
  const auto shifted = [&](int i) { return __dp4a(hashes[i], 0x40404040U, static_cast<uint32_t>(-509 * 64)); };
  return __byte_perm(__byte_perm(shifted(0), shifted(1), 0x51), __byte_perm(shifted(2), shifted(3), 0x51), 0x5410);
}

// Dense small numbers, so that the switch below is one jump.
constexpr int format_number(const PackedShape& shape) {
  if (shape.rotated()) return (shape.sums_bytes() ? 40 : 56) + shape.half_bits;
  return static_cast<int>(shape.type);
}

// Calls visitor(std::type_identity<Format>()) for the format that has this number.
template <typename Visitor>
__device__ __forceinline__ void visit_format(int number, const Visitor& visitor) {
#define PERGOLA_BLOCKS(name)               \
  case static_cast<int>(TensorType::name): \
    return visitor(std::type_identity<BlockFormat<TensorType::name>>());
#define PERGOLA_TRELLIS(half_bits, codebook)                             \
  case format_number({TensorType::exl3, Codebook::codebook, half_bits}): \
    return visitor(std::type_identity<TrellisFormat<half_bits, Codebook::codebook == Codebook::mul1>>());
#define PERGOLA_WHOLE_RATE(bits) PERGOLA_TRELLIS(2 * (bits), mul1) PERGOLA_TRELLIS(2 * (bits), mcg)
  // clang-format off
  switch (number) {
    PERGOLA_BLOCKS(f16) PERGOLA_BLOCKS(q4_0) PERGOLA_BLOCKS(q4_1) PERGOLA_BLOCKS(q5_0) PERGOLA_BLOCKS(q5_1)
    PERGOLA_BLOCKS(q8_0) PERGOLA_BLOCKS(q2_k) PERGOLA_BLOCKS(q3_k) PERGOLA_BLOCKS(q4_k) PERGOLA_BLOCKS(q5_k)
    PERGOLA_BLOCKS(q6_k) PERGOLA_BLOCKS(iq1_s) PERGOLA_BLOCKS(iq1_m) PERGOLA_BLOCKS(iq2_xxs) PERGOLA_BLOCKS(iq2_xs)
    PERGOLA_BLOCKS(iq2_s) PERGOLA_BLOCKS(iq3_xxs) PERGOLA_BLOCKS(iq3_s) PERGOLA_BLOCKS(iq4_nl) PERGOLA_BLOCKS(iq4_xs)
    PERGOLA_BLOCKS(mxfp4)
    PERGOLA_WHOLE_RATE(1) PERGOLA_WHOLE_RATE(2) PERGOLA_WHOLE_RATE(3) PERGOLA_WHOLE_RATE(4)
    PERGOLA_WHOLE_RATE(5) PERGOLA_WHOLE_RATE(6) PERGOLA_WHOLE_RATE(7) PERGOLA_WHOLE_RATE(8)
    PERGOLA_TRELLIS(3, mul1) PERGOLA_TRELLIS(5, mul1) PERGOLA_TRELLIS(7, mul1)
    default: __builtin_unreachable();
  }
  // clang-format on
#undef PERGOLA_WHOLE_RATE
#undef PERGOLA_TRELLIS
#undef PERGOLA_BLOCKS
}

// A lane's share of a whole group: [tile][output g or g + 8][word].
using HalfGroup = HalfRun[2][2];
using ByteGroup = uint32_t[2][2][8];

__device__ __forceinline__ void decode_halves(int format, const UnitGroup& group, HalfGroup& weights) {
  visit_format(format, [&](auto identity) __attribute__((always_inline)) {
    const typename decltype(identity)::type decoder(group);
    decoder.halves(0, weights[0]);
    decoder.halves(1, weights[1]);
  });
}

// visit_format for those that decode straight to bytes: the coarse rates of mul1.
template <typename Visitor>
__device__ __forceinline__ void visit_byte_format(int number, const Visitor& visitor) {
  visit_format(number, [&](auto identity) __attribute__((always_inline)) {
    constexpr PackedShape shape = decltype(identity)::type::shape;
    if constexpr (shape.sums_bytes() && shape.coarse()) {
      visitor(identity);
    } else {
      __builtin_unreachable();
    }
  });
}

template <int half_bits>
__device__ __forceinline__ void decode_bytes(const TrellisFormat<half_bits, true>& format, ByteGroup& weights) {
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    uint32_t hashes[2][16];
    format.hashes(part / 2, part % 2, hashes);
#pragma unroll
    for (int i = 0; i < 8; ++i) weights[part / 2][i / 4][part % 2 * 4 + i % 4] = mul1_bytes(hashes[i / 4] + i % 4 * 4);
  }
}

// Starts to copy a multiple of 16 bytes to shared memory, as one of `threads`.
__device__ __forceinline__ void copy_range(uint32_t destination, const std::byte* source, int bytes, int thread,
                                           int threads) {
#pragma unroll 1
  for (int byte = 16 * thread; byte < bytes; byte += 16 * threads) copy_async(destination + byte, source + byte);
}

}  // namespace pergola::cuda
