// Rounding to integers: activations for each kind of arithmetic, and unquantized weights.
#if defined(PERGOLA_CPU_ROUNDING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PERGOLA_CPU_ROUNDING_INL_H
#undef PERGOLA_CPU_ROUNDING_INL_H
#else
#define PERGOLA_CPU_ROUNDING_INL_H
#endif

#include <bit>

#include "backend/cpu/matrix/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pergola::cpu::HWY_NAMESPACE {

// Writes values / scale as `Code`s and returns their sum.
template <typename Code, int Count>
HWY_INLINE int32_t round_codes(const float* values, float scale, void* codes) {
  const hn::Rebind<Code, hn::ScalableTag<float>> tag;
  const Floats inverse = splat(scale > std::numeric_limits<float>::min() ? 1 / scale : 0);
  Integers sum = hn::Zero(integers);
  PERGOLA_UNROLL
  for (int index = 0; index < Count; index += lanes) {
    const Integers rounded = hn::NearestInt(load(values + index) * inverse);
    store_bytes(hn::DemoteTo(tag, rounded), tag, static_cast<Code*>(codes) + index);
    sum = sum + rounded;
  }
  return hn::ReduceSum(integers, sum);
}

// With 16-bit codes, the lengths of a group of activations and of weights are kept below 2^15 and 2^16, so that by
// Cauchy and Schwarz their dot product fits 32 bits.
inline constexpr float longest_activations = 32700;
inline constexpr float longest_weights = 65400;

template <typename Math, int ZeroPoint>
void prepare(const PackedMatrix& matrix, const float* values, std::byte* operand) {
  auto* group = reinterpret_cast<Math::Operand*>(operand);
  for (int first = 0; first < matrix.padded_inputs; first += hadamard_width) {
    const float* run = values + first;
    HWY_ALIGN float copy[hadamard_width];
    if constexpr (Math::kind == Codes::wide) {
      if (const int present = matrix.inputs - first; present < hadamard_width) {
        std::fill(std::copy_n(run, present, copy), std::end(copy), 0.0F);
        run = copy;
      }
      if (matrix.input_scales != nullptr) {
        for (int index = 0; index < hadamard_width; index += lanes) {
          store(load(run + index) * load(matrix.input_scales + first + index), copy + index);
        }
        hadamard<hadamard_width>(copy);
        run = copy;
      }
    }
    const float* end = run + std::min(hadamard_width, matrix.padded_inputs - first);
    for (; run < end; run += Math::group, ++group) {
      int32_t sum = 0;
      if constexpr (Math::kind == Codes::wide) {
        group->scale = std::sqrt(sum_of_squares(run, Math::group)) * (1 / longest_activations);
        sum = round_codes<int16_t, Math::group>(run, group->scale, group->lines);
      } else {
        group->scale = largest_magnitude<Math::group>(run) * (1.0F / 127);
        sum = round_codes<int8_t, Math::group>(run, group->scale, group->lines);
      }
      if constexpr (Math::affine) {
        group->sum = static_cast<float>(sum) * group->scale;
      } else {
        group->start = -ZeroPoint * sum;
      }
    }
  }
}

template <typename Format>
constexpr MatrixKernel kernel_of(void (*multiplier)(const MatrixTask&, std::byte*)) {
  using Math = Format::Math;
  return {&prepare<Math, Format::zero_point>, multiplier, {Math::group, sizeof(typename Math::Operand)}};
}

HWY_INLINE Floats load_brain_floats(const void* source) {
  return hn::PromoteTo(floats, load_bytes(hn::Rebind<hwy::bfloat16_t, hn::ScalableTag<float>>(), source));
}

struct FixedPoint {
  using Math = ArithmeticOf<Codes::wide, fixed_point_block.weights>;
  static constexpr int zero_point = 0;
  static constexpr int width = 2;
  static constexpr BlockGeometry block = fixed_point_block;
  static constexpr int direct_rows = 128;  // Beyond this, prefetching costs more than it gains.

  static constexpr int place(int line, int panel) { return (line * width + panel) * vector_bytes; }
  static constexpr int scale_place(int panel) { return place(Math::lines, 0) + panel * lanes * 2; }

  const std::byte* bytes;
  HWY_INLINE Words codes(int, int line, int panel) const { return load_bytes(words, bytes + place(line, panel)); }
  HWY_INLINE Floats scale(int, int panel) const { return load_brain_floats(bytes + scale_place(panel)); }
};

inline void round_to_fixed_point(TensorType type, const std::byte* weights, int block_count, std::byte* blocks) {
  constexpr int count = fixed_point_block.weights;
  const int step = block_geometry(type).bytes * lanes;
  for (int block = 0; block < block_count; ++block, blocks += fixed_point_block.bytes) {
    HWY_ALIGN float values[count];
    for (int index = 0; index < count; index += lanes, weights += step) {
      store(type == TensorType::f32   ? load_bytes(floats, weights)
            : type == TensorType::f16 ? load_halves(weights)
                                      : load_brain_floats(weights),
            values + index);
    }
    const float least_scale = std::max(std::sqrt(sum_of_squares(values, count)) / longest_weights,
                                       largest_magnitude<count>(values) / std::numeric_limits<int16_t>::max());
    const auto scale = static_cast<uint16_t>((std::bit_cast<uint32_t>(least_scale) + 0xFFFF) >> 16);
    round_codes<int16_t, count>(values, std::bit_cast<float>(uint32_t{scale} << 16), blocks);
    std::memcpy(blocks + count * sizeof(int16_t), &scale, sizeof scale);
  }
}

}  // namespace pergola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
