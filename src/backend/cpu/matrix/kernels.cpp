#include "backend/cpu/matrix/kernels.h"

#include "backend/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/matrix/kernels.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/matrix/grids-inl.h"
#include "backend/cpu/matrix/trellis-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pergola::cpu::HWY_NAMESPACE {
namespace {

template <typename Format>
constexpr MatrixKernel kernel = kernel_of<Format>(&multiply<Format>);

int panel_lanes() { return lanes; }

MatrixKernel kernel_for(const Matrix& matrix) {
  switch (matrix.type) {
      // clang-format off
    case TensorType::q4_0: return kernel<Q40>;
    case TensorType::q4_1: return kernel<Q41>;
    case TensorType::q5_0: return kernel<Q50>;
    case TensorType::q5_1: return kernel<Q51>;
    case TensorType::q8_0: return kernel<Q80>;
    case TensorType::q2_k: return kernel<Q2K>;
    case TensorType::q3_k: return kernel<Q3K>;
    case TensorType::q4_k: return kernel<SixBitScales<TensorType::q4_k>>;
    case TensorType::q5_k: return kernel<SixBitScales<TensorType::q5_k>>;
    case TensorType::q6_k: return kernel<Q6K>;
    case TensorType::iq1_s: return kernel<Iq1S>;
    case TensorType::iq1_m: return kernel<Iq1M>;
    case TensorType::iq2_xxs: return kernel<Iq2Xxs>;
    case TensorType::iq2_xs: return kernel<Iq2Xs>;
    case TensorType::iq2_s: return kernel<Iq2S>;
    case TensorType::iq3_xxs: return kernel<Iq3Xxs>;
    case TensorType::iq3_s: return kernel<Iq3S>;
    case TensorType::iq4_nl: return kernel<Iq4Nl>;
    case TensorType::iq4_xs: return kernel<Iq4Xs>;
    case TensorType::mxfp4: return kernel<Mxfp4>;
    case TensorType::f32: case TensorType::f16: case TensorType::bf16: return kernel<FixedPoint>;
      // clang-format on
    case TensorType::exl3:
      return matrix.codebook == Codebook::mul1
                 ? trellis_kernel<ByteSumCodebook, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16>(matrix.half_bits)
                 : trellis_kernel<HalfSumCodebook, 2, 4, 6, 8, 10, 12, 14, 16>(matrix.half_bits);
    case TensorType::exl3_embedding:
      break;
  }
  return {};
}

}  // namespace
}  // namespace pergola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pergola::cpu {

HWY_EXPORT(panel_lanes);
HWY_EXPORT(kernel_for);
HWY_EXPORT(round_to_fixed_point);

int panel_lanes() { return HWY_DYNAMIC_DISPATCH(panel_lanes)(); }

MatrixKernel kernel_for(const Matrix& matrix) { return HWY_DYNAMIC_DISPATCH(kernel_for)(matrix); }

void round_to_fixed_point(TensorType type, const std::byte* weights, int block_count, std::byte* blocks) {
  HWY_DYNAMIC_DISPATCH(round_to_fixed_point)(type, weights, block_count, blocks);
}

}  // namespace pergola::cpu
#endif
