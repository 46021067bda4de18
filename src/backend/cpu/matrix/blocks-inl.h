// GGUF's block types as formats. Their four neighbouring bytes hold four neighbouring weights, so a panel keeps each
// block's words whole. Byte offsets here skip a block's *stub*: the one or two bytes of scale that do
// not fill a word, which precede the words in a panel.
#if defined(PERGOLA_CPU_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PERGOLA_CPU_BLOCKS_INL_H
#undef PERGOLA_CPU_BLOCKS_INL_H
#else
#define PERGOLA_CPU_BLOCKS_INL_H
#endif

#include "backend/cpu/matrix/grid_tables.h"
#include "backend/cpu/matrix/tile-inl.h"
#include "backend/cpu/matrix/word_order.h"
#include "formats/blocks.h"

HWY_BEFORE_NAMESPACE();
namespace pergola::cpu::HWY_NAMESPACE {

template <TensorType Type, Codes Kind, int Group, bool Affine, int ZeroPoint = 0>
class BlockView {
 public:
  using Math = ArithmeticOf<Kind, Group, Affine>;
  static constexpr int zero_point = Kind == Codes::full ? full_zero_point : ZeroPoint;
  static constexpr int width = 1;
  static constexpr BlockGeometry block = block_geometry(Type);
  static constexpr int direct_rows = 32;

  const std::byte* bytes;

 protected:
  HWY_INLINE Words word(size_t offset) const {
    static constexpr auto places = word_places(Type, block.bytes / 4);
    constexpr bool reordered = places != word_places(TensorType::f32, block.bytes / 4);
    return load_bytes(words,
                      bytes + block.bytes % 4 * lanes + (reordered ? places[offset / 4] : offset / 4) * vector_bytes);
  }

  // `count` bits from bit `bit` after byte `offset`, all in one word.
  HWY_INLINE Words field(size_t offset, size_t bit, int count) const {
    const size_t position = 8 * offset + bit;
    return hn::ShiftRightSame(word(position / 8), static_cast<int>(position % 32)) & hn::Set(words, (1U << count) - 1);
  }

  // The same field of each of a word's four bytes, moved from bit `from` to bit `to`.
  HWY_INLINE Words fields(size_t offset, size_t from, int count, size_t to = 0) const {
    const Words mask = hn::Set(words, 0x01010101U * (((1U << count) - 1) << to));
    return moved(word(offset), from, to) & mask;
  }

  // Bits that enter a byte from its neighbours are left for the caller to mask.
  static HWY_INLINE Words moved(Words value, size_t from, size_t to) {
    if (to == 0) return hn::ShiftRightSame(value, static_cast<int>(from));
    if constexpr (has_vnni) return hn::RotateRightSame(value, static_cast<int>((from - to) % 32));
    return hn::ShiftLeftSame(hn::ShiftRightSame(value, static_cast<int>(from)), static_cast<int>(to));
  }

  // Sixteen low nibbles, then sixteen high ones.
  HWY_INLINE Words nibbles(size_t offset, int line) const { return fields(offset + line % 4 * 4, line / 4 * 4, 4); }

  // Packing puts one-bit fields (packing.cpp, `spread`) where a line finds its four at this bit of each byte.
  static constexpr size_t spread_bit(size_t line) { return line % 2 * 4 + line / 2; }

  // Line `line` of the 16-wide group `group`, where each run of 128 weights shares 32 bytes.
  HWY_INLINE Words bit_pairs(size_t offset, size_t group, int line, size_t to = 0) const {
    return fields(offset + group / 8 * 32 + group % 2 * 16 + 4 * line, group / 2 % 4 * 2, 2, to);
  }

  static HWY_INLINE Floats low_half(Words value) {
    const hn::Rebind<uint16_t, hn::ScalableTag<uint32_t>> half_words;
    return hn::PromoteTo(floats, hn::BitCast(halves, hn::TruncateTo(half_words, value)));
  }
  HWY_INLINE Floats half(size_t offset) const { return low_half(field(offset, 0, 16)); }
  HWY_INLINE Floats stub_half() const { return load_halves(bytes); }

  static HWY_INLINE Floats number(Words value, int less = 0) {
    return hn::ConvertTo(floats, hn::BitCast(integers, value) - hn::Set(integers, less));
  }

  static HWY_INLINE Words look_up(const Levels& levels, Words indices) {
    const Words table = full_codes(hn::BitCast(words, hn::LoadDup128(signed_octets, levels.data())));
    return hn::TableLookupBytes(table, indices);
  }
};

struct Q40 : BlockView<TensorType::q4_0, Codes::narrow, 32, false, 8> {
  HWY_INLINE Words codes(size_t, int line, int) const { return nibbles(0, line); }
  HWY_INLINE Floats scale(size_t, int) const { return stub_half(); }
};

struct Q41 : BlockView<TensorType::q4_1, Codes::narrow, 32, true> {
  HWY_INLINE Words codes(size_t, int line, int) const { return nibbles(4, line); }
  HWY_INLINE Floats scale(size_t, int) const { return half(0); }
  HWY_INLINE Floats offset(size_t, int) const { return half(2); }
};

struct Q50 : BlockView<TensorType::q5_0, Codes::narrow, 32, false, 16> {
  HWY_INLINE Words codes(size_t, int line, int) const { return nibbles(4, line) | fields(0, spread_bit(line), 1, 4); }
  HWY_INLINE Floats scale(size_t, int) const { return stub_half(); }
};

struct Q51 : BlockView<TensorType::q5_1, Codes::narrow, 32, true> {
  HWY_INLINE Words codes(size_t, int line, int) const { return nibbles(8, line) | fields(4, spread_bit(line), 1, 4); }
  HWY_INLINE Floats scale(size_t, int) const { return half(0); }
  HWY_INLINE Floats offset(size_t, int) const { return half(2); }
};

struct Q80 : BlockView<TensorType::q8_0, Codes::full, 32, false> {
  HWY_INLINE Words codes(size_t, int line, int) const { return full_codes(word(4 * line)); }
  HWY_INLINE Floats scale(size_t, int) const { return stub_half(); }
};

struct Q2K : BlockView<TensorType::q2_k, Codes::narrow, 16, true> {
  Floats step = half(80);
  Floats offset_step = hn::Neg(half(82));
  HWY_INLINE Words codes(size_t group, int line, int) const { return bit_pairs(16, group, line); }
  HWY_INLINE Floats scale(size_t group, int) const { return step * number(field(group, 0, 4)); }
  HWY_INLINE Floats offset(size_t group, int) const { return offset_step * number(field(group, 4, 4)); }
};

struct Q3K : BlockView<TensorType::q3_k, Codes::narrow, 16, false, 4> {
  Floats step = stub_half();
  HWY_INLINE Words codes(size_t group, int line, int) const {
    return bit_pairs(32, group, line) | fields(group % 2 * 16 + 4 * line, group / 2, 1, 2);
  }
  HWY_INLINE Floats scale(size_t group, int) const {
    const Words high = field(104 + group % 4, group / 4 * 2, 2);
    return step * number(field(96 + group % 8, group / 8 * 4, 4) | hn::ShiftLeft<4>(high), 32);
  }
};

// Q4_K and Q5_K.
template <TensorType Type>
struct SixBitScales : BlockView<Type, Codes::narrow, 32, true> {
  Floats step = this->half(0);
  Floats offset_step = hn::Neg(this->half(2));

  HWY_INLINE Words codes(size_t group, int line, int) const {
    constexpr bool five_bits = Type == TensorType::q5_k;
    const Words low = this->fields((five_bits ? 48 : 16) + group / 2 * 32 + 4 * line, group % 2 * 4, 4);
    return five_bits ? low | this->fields(16 + 4 * line, group, 1, 4) : low;
  }
  // Packing splits the sixteen six-bit numbers into a word of nibbles for each kind, and a word of their top bits.
  HWY_INLINE Floats six_bits(size_t group, size_t kind) const {
    const Words high = this->moved(this->word(12), 4 * group + 2 * kind, 4) & hn::Set(words, 0x30);
    return this->number(this->field(4 + 4 * kind, 4 * group, 4) | high);
  }
  HWY_INLINE Floats scale(size_t group, int) const { return step * six_bits(group, 0); }
  HWY_INLINE Floats offset(size_t group, int) const { return offset_step * six_bits(group, 1); }
};

struct Q6K : BlockView<TensorType::q6_k, Codes::narrow, 16, false, 32> {
  Floats step = stub_half();
  HWY_INLINE Words codes(size_t group, int line, int) const {
    return fields(group / 8 * 64 + group % 4 * 16 + 4 * line, group & 4, 4) | bit_pairs(128, group, line, 4);
  }
  HWY_INLINE Floats scale(size_t group, int) const {
    const Words top = hn::ShiftLeftSame(word(192 + group), static_cast<int>(24 - group % 4 * 8));
    return step * hn::ConvertTo(floats, hn::ShiftRight<24>(hn::BitCast(integers, top)));
  }
};

struct Iq4Nl : BlockView<TensorType::iq4_nl, Codes::full, 32, false> {
  HWY_INLINE Words codes(size_t, int line, int) const { return look_up(iq4_values, nibbles(0, line)); }
  HWY_INLINE Floats scale(size_t, int) const { return stub_half(); }
};

struct Iq4Xs : BlockView<TensorType::iq4_xs, Codes::full, 32, false> {
  Floats step = half(0);
  HWY_INLINE Words codes(size_t group, int line, int) const {
    return look_up(iq4_values, nibbles(8 + 16 * group, line));
  }
  HWY_INLINE Floats scale(size_t group, int) const {
    return step * number(field(4, 4 * group, 4) | hn::ShiftLeft<4>(field(2, 2 * group, 2)), 32);
  }
};

struct Mxfp4 : BlockView<TensorType::mxfp4, Codes::full, 32, false> {
  HWY_INLINE Words codes(size_t, int line, int) const { return look_up(doubled_fp4_values, nibbles(0, line)); }
  HWY_INLINE Floats scale(size_t, int) const {
    const Words exponent = hn::PromoteTo(words, load_bytes(hn::Rebind<uint8_t, hn::ScalableTag<uint32_t>>(), bytes));
    return hn::BitCast(floats, hn::ShiftLeft<23>(exponent)) * splat(0.5F);
  }
};

}  // namespace pergola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
