#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

// Numbers as files store them: little-endian, at any alignment, often in 16 bits.
namespace pergola {

static_assert(std::endian::native == std::endian::little);

template <typename Value>
Value load_unaligned(const void* address) {
  Value value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

constexpr float widen_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Without branches, so that loops over it vectorise, and without subnormal floats, which are slow.
constexpr float widen_f16(uint16_t bits) {
  const int32_t magnitude = bits & 0x7FFF;
  const int32_t is_small = -int32_t{magnitude < 0x0400};
  const int32_t is_special = -int32_t{magnitude >= 0x7C00};
  const int32_t normal = ((magnitude << 13) + (112 << 23)) | (is_special & 0x7F800000);
  const auto small = std::bit_cast<int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return std::bit_cast<float>((small & is_small) | (normal & ~is_small) | ((bits & 0x8000) << 16));
}

// Rounds once, to nearest even.
uint16_t narrow_f16(double value);

}  // namespace pergola
