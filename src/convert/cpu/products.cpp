#include "convert/cpu/products.h"

#include <algorithm>

#include "backend/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "convert/cpu/products.cpp"
#include <hwy/aligned_allocator.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace pergola::convert::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> floats;
constexpr size_t lanes = hn::MaxLanes(floats);
// A tile's sums stay in registers, and a panel of the right matrix in the first cache.
constexpr size_t tile_rows = lanes == 16 ? 8 : 4;
constexpr size_t tile_columns = 2 * lanes;
constexpr size_t panel_depth = 128;

// `left` is [depth][tile_rows] and `right` [depth][tile_columns].
HWY_INLINE void multiply_tile(float factor, const float* left, const float* right, size_t depth, View sum) {
  hn::Vec<decltype(floats)> sums[2 * tile_rows];
#pragma GCC unroll 16
  for (auto& vector : sums) vector = hn::Zero(floats);
  for (size_t step = 0; step < depth; ++step, left += tile_rows, right += tile_columns) {
    const auto first = hn::Load(floats, right);
    const auto second = hn::Load(floats, right + lanes);
#pragma GCC unroll 8
    for (size_t row = 0; row < tile_rows; ++row) {
      const auto value = hn::Set(floats, left[row]);
      sums[2 * row] = hn::MulAdd(value, first, sums[2 * row]);
      sums[2 * row + 1] = hn::MulAdd(value, second, sums[2 * row + 1]);
    }
  }
#pragma GCC unroll 16
  for (size_t index = 0; index < 2 * tile_rows; ++index) {
    float* target = sum.data + index / 2 * sum.row_step + index % 2 * lanes;
    hn::StoreU(hn::MulAdd(hn::Set(floats, factor), sums[index], hn::LoadU(floats, target)), floats, target);
  }
}

void multiply_piece(float factor, ConstView left, ConstView right, View sum) {
  thread_local const auto scratch = hwy::AllocateAligned<float>((piece_rows + piece_columns) * panel_depth);
  float* left_panels = scratch.get();
  float* right_panels = left_panels + piece_rows * panel_depth;
  for (size_t first = 0; first < right.rows; first += panel_depth) {
    const size_t depth = std::min(panel_depth, right.rows - first);
    for (size_t step = 0; step < depth; ++step) {
      for (size_t row = 0; row < sum.rows; row += tile_rows) {
        const float* source = &left.at(row, first + step);
        float* target = left_panels + row * depth + step * tile_rows;
        if (left.row_step == 1) {
          hwy::CopyBytes<sizeof(float) * tile_rows>(source, target);
        } else {
          for (size_t index = 0; index < tile_rows; ++index) target[index] = source[index * left.row_step];
        }
      }
      for (size_t column = 0; column < sum.columns; column += tile_columns) {
        hwy::CopyBytes<sizeof(float) * tile_columns>(&right.at(first + step, column),
                                                     right_panels + column * depth + step * tile_columns);
      }
    }
    for (size_t column = 0; column < sum.columns; column += tile_columns) {
      for (size_t row = 0; row < sum.rows; row += tile_rows) {
        multiply_tile(factor, left_panels + row * depth, right_panels + column * depth, depth,
                      sum.part(row, tile_rows, column, tile_columns));
      }
    }
  }
}

}  // namespace
}  // namespace pergola::convert::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pergola::convert {

HWY_EXPORT(multiply_piece);

void multiply_piece(float factor, ConstView left, ConstView right, View sum) {
  HWY_DYNAMIC_DISPATCH(multiply_piece)(factor, left, right, sum);
}

}  // namespace pergola::convert
#endif
