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

template <TensorType Type, int Group>
class GridView : public BlockView<Type, Codes::full, Group, false> {
 public:
  static constexpr int direct_rows = 1;  // Lookups cost more than staging does.

 protected:
  template <size_t Size>
  static HWY_INLINE Words entry(const std::array<uint32_t, Size>& table, Words index) {
    return hn::GatherIndex(words, table.data(), hn::BitCast(integers, index));
  }

  // Line `line` of 32 weights, from its entry and a spread word of their signs.
  static HWY_INLINE Words levels_of(const Levels& levels, Words entry, Words signs, unsigned line) {
    const Words sign = GridView::moved(signs, GridView::spread_bit(line), 3) & hn::Set(words, 0x08080808);
    return GridView::look_up(levels, (entry & hn::Set(words, 0x07070707)) | sign);
  }

  static HWY_INLINE Words half_of(Words entry, int line) { return line % 2 == 0 ? entry : hn::ShiftRight<4>(entry); }

  // Where only seven signs of each octet are stored, the eighth makes their number even. Its place is the top nibble.
  static HWY_INLINE Words with_parity(Words stored) {
    const Words signs = stored & hn::Set(words, 0x0FFFFFFF);
    Words parity = signs ^ hn::ShiftLeft<16>(signs);
    parity = parity ^ hn::ShiftLeft<8>(parity);
    parity = parity ^ hn::ShiftLeft<4>(parity);
    return signs | (parity & hn::Set(words, 0xF0000000));
  }

  static HWY_INLINE Floats odd(Words value) { return hn::MulAdd(GridView::number(value), splat(2), splat(1)); }
};

struct Iq2Xxs : GridView<TensorType::iq2_xxs, 32> {
  Floats step = stub_half() * splat(0.125F);
  HWY_INLINE Words codes(unsigned group, int line, int) const {
    const Words octet = entry(iq2_xxs_table, field(8 * group, line / 2 * 8, 8));
    return levels_of(iq2_levels, half_of(octet, line), with_parity(word(8 * group + 4)), line);
  }
  HWY_INLINE Floats scale(unsigned group, int) const { return step * odd(field(8 * group + 4, 28, 4)); }
};

// Packing gives it the shape of IQ2_XXS, with the indices' ninth bits in place of the scale.
struct Iq2Xs : GridView<TensorType::iq2_xs, 16> {
  Floats step = stub_half() * splat(0.125F);
  HWY_INLINE Words codes(unsigned group, int line, int) const {
    const unsigned start = group / 2 * 8;
    const unsigned place = group % 2 * 2 + line / 2;
    const Words index = field(start + place, 0, 8) | hn::ShiftLeft<8>(field(start + 4, 28 + place, 1));
    return levels_of(iq2_levels, half_of(entry(iq2_xs_table, index), line), with_parity(word(start + 4)),
                     group % 2 * 4 + line);
  }
  HWY_INLINE Floats scale(unsigned group, int) const { return step * odd(field(64, 4 * group, 4)); }
};

struct Iq2S : GridView<TensorType::iq2_s, 16> {
  Floats step = stub_half() * splat(0.125F);
  HWY_INLINE Words codes(unsigned group, int line, int) const {
    const unsigned octet = 2 * group + line / 2;
    const Words index = field(octet, 0, 8) | hn::ShiftLeft<8>(field(64, 2 * octet, 2));
    return levels_of(iq2_levels, half_of(entry(iq2_s_table, index), line), word(32 + 2 * group), group % 2 * 4 + line);
  }
  HWY_INLINE Floats scale(unsigned group, int) const { return step * odd(field(72, 4 * group, 4)); }
};

struct Iq3Xxs : GridView<TensorType::iq3_xxs, 32> {
  Floats step = stub_half() * splat(0.25F);
  HWY_INLINE Words codes(unsigned group, int line, int) const {
    const Words quad = entry(iq3_xxs_table, field(8 * group + line / 4 * 4, line % 4 * 8, 8));
    return levels_of(iq3_xxs_levels, quad, with_parity(word(64 + 4 * group)), line);
  }
  HWY_INLINE Floats scale(unsigned group, int) const { return step * odd(field(64 + 4 * group, 28, 4)); }
};

struct Iq3S : GridView<TensorType::iq3_s, 32> {
  Floats step = stub_half();
  HWY_INLINE Words codes(unsigned group, int line, int) const {
    const Words high = hn::ShiftLeftSame(field(64 + group, 0, 8), 8 - line) & hn::Set(words, 256);
    const Words quad = entry(iq3_s_table, field(8 * group + line / 4 * 4, line % 4 * 8, 8) | high);
    return levels_of(iq3_s_levels, quad, word(72 + 4 * group), line);
  }
  HWY_INLINE Floats scale(unsigned group, int) const { return step * odd(field(104, 4 * group, 4)); }
};

// IQ1's signs are one to an octet or more.
HWY_INLINE Words all_signs(Words bit) { return hn::Zero(words) - bit; }

struct Iq1S : GridView<TensorType::iq1_s, 32> {
  Floats step = stub_half() * splat(0.125F);
  HWY_INLINE Words codes(unsigned group, int line, int) const {
    const Words index = field(4 * group, line / 2 * 8, 8) | hn::ShiftLeft<8>(field(32 + 2 * group, line / 2 * 3, 3));
    return levels_of(iq1_levels, half_of(entry(iq1_table, index), line), all_signs(field(32 + 2 * group, 15, 1)), 0);
  }
  HWY_INLINE Floats scale(unsigned group, int) const { return step * odd(field(32 + 2 * group, 12, 3)); }
};

struct Iq1M : GridView<TensorType::iq1_m, 16> {
  Floats step = low_half(field(48, 12, 4) | hn::ShiftLeft<4>(field(50, 12, 4)) | hn::ShiftLeft<8>(field(52, 12, 4)) |
                         hn::ShiftLeft<12>(field(54, 12, 4))) *
                splat(0.125F);
  HWY_INLINE Words codes(unsigned group, int line, int) const {
    const unsigned octet = 2 * group + line / 2;
    const Words index = field(octet, 0, 8) | hn::ShiftLeft<8>(field(32, 4 * octet, 3));
    return levels_of(iq1_levels, half_of(entry(iq1_table, index), line), all_signs(field(32, 4 * octet + 3, 1)), 0);
  }
  HWY_INLINE Floats scale(unsigned group, int) const { return step * odd(field(48 + group / 4 * 2, group % 4 * 3, 3)); }
};

}  // namespace pergola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
