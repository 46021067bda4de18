// EXL3's trellis as a format. A lane holds a *segment*: the 32 positions of a tile that make up its columns c and
// c + 8. Decoding costs far more than a store, so weights always pass through staging, as 16-bit fixed point.
#if defined(PERGOLA_CPU_TRELLIS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PERGOLA_CPU_TRELLIS_INL_H
#undef PERGOLA_CPU_TRELLIS_INL_H
#else
#define PERGOLA_CPU_TRELLIS_INL_H
#endif

#include "backend/cpu/matrix/rounding-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pergola::cpu::HWY_NAMESPACE {

// A codebook turns the hashes of two windows into two 16-bit codes, of (code - zero_point) * unit each.
struct ByteSumCodebook {
  using Math = FixedPoint::Math;
  // Four times the byte sum, so that the zero point is an integer to within the weights' own rounding.
  static constexpr float unit = mul1_slope / 4;
  static constexpr int zero_point = static_cast<int>(-mul1_offset / unit);

  static HWY_INLINE Integers add_bytes(Integers sum, Words hash) {
    if constexpr (has_vnni) {
      return hn::SumOfMulQuadAccumulate(integers, hn::BitCast(octets, hash), hn::Set(signed_octets, 4), sum);
    }
    const auto pairs = hn::SatWidenMulPairwiseAdd(shorts, hn::BitCast(octets, hash), hn::Set(signed_octets, 4));
    return sum + hn::WidenMulPairwiseAdd(integers, pairs, hn::Set(shorts, 1));
  }

  static HWY_INLINE Integers pair(Words low, Words high) {
    return add_bytes(hn::ShiftLeft<16>(add_bytes(hn::Zero(integers), high)), low);
  }
};

// mcg and 3inst add two half-precision numbers, whose exponents are 12 to 15. Their bits move straight into floats.
struct HalfSumCodebook {
  using Math = FixedPoint::Math;
  static constexpr float unit = 1.0F / 2048;
  static constexpr int zero_point = 8192;

  static HWY_INLINE Floats upper_half(Words hash) {
    const Words spread = hn::BitCast(words, hn::ShiftRight<3>(hn::BitCast(integers, hash)));
    // The mask 0x8FFF and the flips 0x3B60, with exponents of 124 to 127 in place of 12 to 15.
    return hn::BitCast(floats, (spread & hn::Set(words, 0x81FFE000U)) ^ hn::Set(words, 0x3F6C0000U));
  }

  // Added to 1.5 * 2^12, the sum is rounded to units of 2^-11, which end up in the low bits.
  static HWY_INLINE Words code(Words hash) {
    const Floats sum = upper_half(hash) + upper_half(hn::ShiftLeft<16>(hash));
    return hn::BitCast(words, sum + splat(6144 + zero_point * unit));
  }

  static HWY_INLINE Integers pair(Words low, Words high) {
    return hn::BitCast(integers, hn::OrAnd(hn::ShiftLeft<16>(code(high)), code(low), hn::Set(words, 0xFFFF)));
  }
};

// One tile's segments, as many as there are lanes: whole words, most significant bit first, and at half rates a last
// half word.
template <int HalfBits>
struct Segments {
  static constexpr int word_count = HalfBits / 2;
  static constexpr int bytes = 2 * HalfBits * lanes;

  // Word 0 is the end of the segment before, which the first windows reach into.
  Words stream[word_count + 2];

  static HWY_INLINE Words ending(const std::byte* address) {
    if constexpr (HalfBits % 2 == 0) return load_bytes(words, address + (word_count - 1) * vector_bytes);
    const hn::Rebind<uint16_t, hn::ScalableTag<uint32_t>> half_words;
    return hn::PromoteTo(words, load_bytes(half_words, address + word_count * vector_bytes));
  }

  // With four lanes, a tile's other four segments are at `sibling`.
  HWY_INLINE Segments(const std::byte* address, [[maybe_unused]] const std::byte* sibling) {
    const Words last = ending(address);
#if HWY_MAX_BYTES == 16
    stream[0] = hn::CombineShiftRightLanes<3>(words, last, ending(sibling));
#else
    const Words lane = hn::Iota(words, 0);
    const Words before = hn::BitwiseIfThenElse(hn::Set(words, 7), lane + hn::Set(words, 7), lane);
    stream[0] = hn::TableLookupLanes(last, hn::IndicesFromVec(words, before));
#endif
    PERGOLA_UNROLL
    for (int word = 0; word < word_count; ++word) stream[word + 1] = load_bytes(words, address + word * vector_bytes);
    stream[word_count + 1] = hn::ShiftLeft<16>(last);
  }

  HWY_INLINE Words window(int position) const {
    const int end = 32 + (position + 1) * HalfBits / 2;
    const int word = (end - 1) / 32;
    const int shift = 32 * (word + 1) - end;
    if (shift == 16) return hn::ShiftRight<16>(stream[word]);
    const Words bits =
        shift < 16 ? stream[word] : hn::ShiftLeft<16>(stream[word - 1]) | hn::ShiftRight<16>(stream[word]);
    return hn::ShiftRightSame(bits, shift % 16) & hn::Set(words, 0xFFFF);
  }
};

// The two staged panels are columns c and c + 8 of the same segments.
template <int HalfBits, typename Book>
void stage_trellis(const PackedMatrix& matrix, int output, int first, int count, std::byte* staging) {
  constexpr int tile_inputs = 16;
  constexpr int tiles_per_block = fixed_point_block.weights / tile_inputs;
  using Source = Segments<HalfBits>;
  const size_t start = static_cast<size_t>(first / tile_inputs) * Source::bytes;
  const std::byte* source = matrix.weights + output * matrix.output_bytes + start;
  const std::byte* sibling = matrix.weights + (output ^ 8) * matrix.output_bytes + start;
  const Words multiplier = hn::Set(words, matrix.hash.multiplier);
  const Words addend = hn::Set(words, std::is_same_v<Book, ByteSumCodebook> ? 0 : matrix.hash.addend);
  for (int input = 0; input < count; input += fixed_point_block.weights, staging += panel_block_bytes<FixedPoint>) {
    for (int tile = 0; tile < tiles_per_block; ++tile, source += Source::bytes, sibling += Source::bytes) {
      prefetch<Source::bytes>(source + prefetch_lead);
      const Source segments(source, sibling);
      PERGOLA_UNROLL
      for (int pair = 0; pair < 16; ++pair) {
        const int line = tile * 8 + pair % 2 * 4 + pair / 4;
        const Integers codes = Book::pair(segments.window(2 * pair) * multiplier + addend,
                                          segments.window(2 * pair + 1) * multiplier + addend);
        store_bytes(codes, integers, staging + FixedPoint::place(line, pair / 2 % 2));
      }
    }
    constexpr uint32_t two_ones = 0x3F803F80;  // In bfloat16.
    store_bytes(hn::Set(words, two_ones), words, staging + FixedPoint::scale_place(0));
  }
}

// Puts a run of products from the order of the segments into that of the outputs, and rotates it back.
HWY_INLINE void finish_trellis_run(float* products, const float* output_scales, float unit) {
  HWY_ALIGN float ordered[hadamard_width];
  PERGOLA_UNROLL
  for (int index = 0; index < hadamard_width; index += 4) {
    const int segment = index / (2 * lanes) * lanes + index % lanes;
    const int output = segment / 8 * 16 + index / lanes % 2 * 8 + segment % 8;
    std::memcpy(ordered + output, products + index, 4 * sizeof(float));
  }
  hadamard<hadamard_width>(ordered);
  for (int index = 0; index < hadamard_width; index += lanes) {
    store(load(ordered + index) * splat(unit) * load(output_scales + index), products + index);
  }
}

HWY_NOINLINE inline void multiply_rotated(const MatrixTask& task, Stager stager, float unit, std::byte* staging) {
  multiply_staged<FixedPoint>(task, stager, staging);
  for (int row = 0; row < task.row_count; ++row) {
    for (int output = task.first_output; output < task.first_output + task.output_count; output += hadamard_width) {
      finish_trellis_run(task.products + row * task.product_stride + output, task.matrix->output_scales + output, unit);
    }
  }
}

template <int HalfBits, typename Book>
void multiply_trellis(const MatrixTask& task, std::byte* staging) {
  multiply_rotated(task, &stage_trellis<HalfBits, Book>, Book::unit, staging);
}

// Its `multiply` is null if the rate is not among `Rates`.
template <typename Book, int... Rates>
MatrixKernel trellis_kernel(int half_bits) {
  MatrixKernel kernel = kernel_of<Book>(nullptr);
  ((kernel.multiply = half_bits == Rates ? &multiply_trellis<Rates, Book> : kernel.multiply), ...);
  return kernel;
}

}  // namespace pergola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
