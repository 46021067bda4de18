// GGUF's grid types as formats. An *octet* is eight weights: two lines.
#if defined(PERGOLA_CPU_GRIDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PERGOLA_CPU_GRIDS_INL_H
#undef PERGOLA_CPU_GRIDS_INL_H
#else
#define PERGOLA_CPU_GRIDS_INL_H
#endif

#include "backend/cpu/matrix/blocks-inl.h"
#include "backend/cpu/matrix/grid_tables.h"

HWY_BEFORE_NAMESPACE();
namespace pergola::cpu::HWY_NAMESPACE {

template <size_t Size>
using Table = std::array<uint16_t, Size>;

// AVX-512 searches a small table with permutes several times faster than it gathers from it.
template <size_t Size>
inline constexpr bool permutes = has_vnni && Size <= 513;

// Looks up both halves of each word.
template <size_t Count>
HWY_INLINE Words permute(const uint16_t* table, Words indices) {
  const hn::ScalableTag<uint16_t> tag;
  const auto halfwords = hn::BitCast(tag, indices);
  if constexpr (Count == 4 * lanes) {
    const auto places = hn::IndicesFromVec(tag, halfwords & hn::Set(tag, Count - 1));
    return hn::BitCast(words,
                       hn::TwoTablesLookupLanes(tag, hn::LoadU(tag, table), hn::LoadU(tag, table + Count / 2), places));
  } else {
    return hn::BitCast(words, hn::IfThenElse(hn::TestBit(halfwords, hn::Set(tag, Count / 2)),
                                             hn::BitCast(tag, permute<Count / 2>(table + Count / 2, indices)),
                                             hn::BitCast(tag, permute<Count / 2>(table, indices))));
  }
}

// The upper half of the result is noise.
template <size_t Size>
HWY_INLINE Words entry(const Table<Size>& table, Words index) {
  if constexpr (permutes<Size>) {
    return permute<Size - 1>(table.data(), index);
  } else {
    return hn::GatherOffset(words, reinterpret_cast<const uint32_t*>(table.data()),
                            hn::BitCast(integers, index + index));
  }
}

template <TensorType Type, int Group>
class GridView : public BlockView<Type, Codes::full, Group, false> {
 public:
  static constexpr int direct_rows = 1;  // Lookups cost more than staging does.

 protected:
  // The lines of octet `place` of 32 weights, from one entry of eight and a spread word of the 32 signs.
  template <size_t Size>
  static HWY_INLINE void whole_octet(const Table<Size>& table, const Levels& levels, Words index, Words signs,
                                     size_t place, Words* lines) {
    const Words fields = unfold(entry(table, index));
    lines[0] = levels_of(levels, fields, 3, signs, 2 * place);
    lines[1] = levels_of(levels, hn::ShiftRight<2>(fields), 3, signs, 2 * place + 1);
  }

  // The same from two entries of four, whose indices are the halves of `indices`.
  template <size_t Size>
  static HWY_INLINE void split_octet(const Table<Size>& table, const Levels& levels, Words indices, Words signs,
                                     size_t place, Words* lines) {
    Words first;
    Words second;
    if constexpr (permutes<Size>) {
      first = permute<Size - 1>(table.data(), indices);
      second = hn::ShiftRight<16>(first);
    } else {
      first = entry(table, indices & hn::Set(words, 0xFFFF));
      second = entry(table, hn::ShiftRight<16>(indices));
    }
    lines[0] = levels_of(levels, unfold(first), 7, signs, 2 * place);
    lines[1] = levels_of(levels, unfold(second), 7, signs, 2 * place + 1);
  }

  // Bytes `offset` and `offset + 1` as the halves of a word.
  HWY_INLINE Words byte_pair(size_t offset) const {
    const Words places = hn::ShiftLeft<2>(hn::Iota(words, 0) & hn::Set(words, 3)) * hn::Set(words, 0x00010001) +
                         hn::Set(words, 0x80018000 + offset % 4 * 0x00010001);
    return hn::TableLookupBytesOr0(this->word(offset), places);
  }

  // Where only seven signs of each octet are stored, the eighth makes their number even. Its place is the top nibble.
  static HWY_INLINE Words with_parity(Words stored) {
    const Words signs = stored & hn::Set(words, 0x0FFFFFFF);
    Words parity = signs ^ hn::ShiftLeft<16>(signs);
    parity = parity ^ hn::ShiftLeft<8>(parity);
    parity = parity ^ hn::ShiftLeft<4>(parity);
    return signs | (parity & hn::Set(words, 0xF0000000));
  }

  static HWY_INLINE Floats odd(Words value) { return hn::MulAdd(GridView::number(value), splat(2), splat(1)); }

 private:
  // Brings each nibble of the entry in the low half to the bottom of its byte.
  static HWY_INLINE Words unfold(Words entry) {
    const Words low = entry & hn::Set(words, 0xFFFF);
    return low | hn::ShiftLeft<12>(low);
  }

  static HWY_INLINE Words levels_of(const Levels& levels, Words fields, uint32_t mask, Words signs, size_t line) {
    const Words sign = GridView::moved(signs, GridView::spread_bit(line), 3) & hn::Set(words, 0x08080808);
    return GridView::look_up(levels, (fields & hn::Set(words, 0x01010101 * mask)) | sign);
  }
};

struct Iq2Xxs : GridView<TensorType::iq2_xxs, 32> {
  Floats step = stub_half() * splat(0.125F);
  HWY_INLINE void two_lines(size_t group, size_t pair, Words* lines) const {
    whole_octet(iq2_xxs_table, iq2_levels, field(8 * group, 8 * pair, 8), with_parity(word(8 * group + 4)), pair,
                lines);
  }
  HWY_INLINE Floats scale(size_t group, int) const { return step * odd(field(8 * group + 4, 28, 4)); }
};

// Packing gives it the shape of IQ2_XXS, with the indices' ninth bits in place of the scale.
struct Iq2Xs : GridView<TensorType::iq2_xs, 16> {
  Floats step = stub_half() * splat(0.125F);
  HWY_INLINE void two_lines(size_t group, size_t pair, Words* lines) const {
    const size_t start = group / 2 * 8;
    const size_t place = group % 2 * 2 + pair;
    const Words index = field(start + place, 0, 8) | hn::ShiftLeft<8>(field(start + 4, 28 + place, 1));
    whole_octet(iq2_xs_table, iq2_levels, index, with_parity(word(start + 4)), place, lines);
  }
  HWY_INLINE Floats scale(size_t group, int) const { return step * odd(field(64, 4 * group, 4)); }
};

struct Iq2S : GridView<TensorType::iq2_s, 16> {
  Floats step = stub_half() * splat(0.125F);
  HWY_INLINE void two_lines(size_t group, size_t pair, Words* lines) const {
    const size_t octet = 2 * group + pair;
    const Words index = field(octet, 0, 8) | hn::ShiftLeft<8>(field(64, 2 * octet, 2));
    whole_octet(iq2_s_table, iq2_levels, index, word(32 + 2 * group), octet % 4, lines);
  }
  HWY_INLINE Floats scale(size_t group, int) const { return step * odd(field(72, 4 * group, 4)); }
};

struct Iq3Xxs : GridView<TensorType::iq3_xxs, 32> {
  Floats step = stub_half() * splat(0.25F);
  HWY_INLINE void two_lines(size_t group, size_t pair, Words* lines) const {
    split_octet(iq3_xxs_table, iq3_xxs_levels, byte_pair(8 * group + 2 * pair), with_parity(word(64 + 4 * group)), pair,
                lines);
  }
  HWY_INLINE Floats scale(size_t group, int) const { return step * odd(field(64 + 4 * group, 28, 4)); }
};

struct Iq3S : GridView<TensorType::iq3_s, 32> {
  Floats step = stub_half();
  HWY_INLINE void two_lines(size_t group, size_t pair, Words* lines) const {
    const Words ninth_bits = field(64 + group, 0, 8);
    const Words both = hn::ShiftLeft<15>(ninth_bits) | ninth_bits;
    const Words high = hn::ShiftLeftSame(both, static_cast<int>(8 - 2 * pair)) & hn::Set(words, 0x01000100);
    split_octet(iq3_s_table, iq3_s_levels, byte_pair(8 * group + 2 * pair) | high, word(72 + 4 * group), pair, lines);
  }
  HWY_INLINE Floats scale(size_t group, int) const { return step * odd(field(104, 4 * group, 4)); }
};

// IQ1's signs are one to an octet or more.
HWY_INLINE Words all_signs(Words bit) { return hn::Zero(words) - bit; }

struct Iq1S : GridView<TensorType::iq1_s, 32> {
  Floats step = stub_half() * splat(0.125F);
  HWY_INLINE void two_lines(size_t group, size_t pair, Words* lines) const {
    const Words index = field(4 * group, 8 * pair, 8) | hn::ShiftLeft<8>(field(32 + 2 * group, 3 * pair, 3));
    whole_octet(iq1_table, iq1_levels, index, all_signs(field(32 + 2 * group, 15, 1)), 0, lines);
  }
  HWY_INLINE Floats scale(size_t group, int) const { return step * odd(field(32 + 2 * group, 12, 3)); }
};

struct Iq1M : GridView<TensorType::iq1_m, 16> {
  Floats step = low_half(field(48, 12, 4) | hn::ShiftLeft<4>(field(50, 12, 4)) | hn::ShiftLeft<8>(field(52, 12, 4)) |
                         hn::ShiftLeft<12>(field(54, 12, 4))) *
                splat(0.125F);
  HWY_INLINE void two_lines(size_t group, size_t pair, Words* lines) const {
    const size_t octet = 2 * group + pair;
    const Words index = field(octet, 0, 8) | hn::ShiftLeft<8>(field(32, 4 * octet, 3));
    whole_octet(iq1_table, iq1_levels, index, all_signs(field(32, 4 * octet + 3, 1)), 0, lines);
  }
  HWY_INLINE Floats scale(size_t group, int) const { return step * odd(field(48 + group / 4 * 2, group % 4 * 3, 3)); }
};

}  // namespace pergola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
