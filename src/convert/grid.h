#pragma once

#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>

// Floats in the memory of the device that converts. Only its Arithmetic may touch them.
namespace pergola::convert {

// A rectangle of floats inside a larger one, or its transpose.
template <typename Value>
struct GridView {
  Value* data = nullptr;
  size_t rows = 0;
  size_t columns = 0;
  size_t row_step = 0;
  size_t column_step = 1;

  constexpr Value& at(size_t row, size_t column) const { return data[row * row_step + column * column_step]; }
  constexpr GridView part(size_t row, size_t row_count, size_t column, size_t column_count) const {
    return {data + row * row_step + column * column_step, row_count, column_count, row_step, column_step};
  }
  GridView band(size_t row, size_t row_count) const { return part(row, row_count, 0, columns); }
  GridView strip(size_t column, size_t column_count) const { return part(0, rows, column, column_count); }
  GridView transposed() const { return {data, columns, rows, column_step, row_step}; }
  constexpr bool is_transposed() const { return column_step > 1 && row_step == 1; }
  // As one row.
  GridView diagonal() const { return {data, 1, rows, 0, row_step + column_step}; }
  template <std::same_as<const float> Constant>
  operator GridView<Constant>() const {
    return {data, rows, columns, row_step, column_step};
  }
};

using View = GridView<float>;
using ConstView = GridView<const float>;

using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Floats by rows.
struct Grid {
  bool empty() const { return memory == nullptr; }
  View view() { return {reinterpret_cast<float*>(memory.get()), rows, columns, columns}; }
  ConstView view() const { return {reinterpret_cast<const float*>(memory.get()), rows, columns, columns}; }
  operator View() & { return view(); }
  operator ConstView() const { return view(); }

  size_t rows = 0;
  size_t columns = 0;
  Memory memory;
};

// At each place, `factor` times the values that up to three views have there. A view of one row stands for all rows,
// and one of one column for all columns.
struct Terms {
  static constexpr int most_views = 3;

  explicit Terms(float scalar, ConstView first = {}, ConstView second = {}, ConstView third = {})
      : factor(scalar), views{first, second, third} {
    for (ConstView& view : views) {
      if (view.rows == 1) view.row_step = 0;
      if (view.columns == 1) view.column_step = 0;
    }
  }
  Terms transposed() const {
    return Terms(factor, views[0].transposed(), views[1].transposed(), views[2].transposed());
  }

  float factor;
  ConstView views[most_views];
};

}  // namespace pergola::convert
