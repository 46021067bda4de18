#include "convert/arithmetic.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <new>
#include <numeric>

#include "backend/cpu/rows.h"
#include "convert/cpu/products.h"
#include "convert/cpu/viterbi.h"
#include "convert/vectors.h"
#include "formats/blocks.h"
#include "formats/scalars.h"
#include "formats/trellis.h"

namespace pergola::convert::cpu {
namespace {

using pergola::cpu::for_each_row;

// Transposed views are walked in tiles of so many rows, which share their cache lines.
constexpr size_t tile_rows = 16;
constexpr size_t tile_columns = 256;
using Run = std::array<float, tile_columns>;

void evaluate(const Terms& terms, size_t row, size_t column, size_t count, Run& run) {
  std::fill_n(run.begin(), count, terms.factor);
  for (const ConstView& view : terms.views) {
    if (view.data == nullptr) return;
    const float* values = &view.at(row, column);
    if (view.column_step == 1) {
      for (size_t index = 0; index < count; ++index) run[index] *= values[index];
    } else {
      for (size_t index = 0; index < count; ++index) run[index] *= values[index * view.column_step];
    }
  }
}

void substitute(ConstView triangle, View values) {
  const auto in_order = [&](size_t index) { return triangle.is_transposed() ? index : triangle.rows - 1 - index; };
  for (size_t index = 0; index < triangle.rows; ++index) {
    const size_t row = in_order(index);
    for (size_t done = 0; done < index; ++done) {
      add_scaled(-triangle.at(row, in_order(done)), &values.at(in_order(done), 0), values.columns, &values.at(row, 0));
    }
    scale(1 / triangle.at(row, row), {&values.at(row, 0), values.columns});
  }
}

void rotate_band(View band) {
  for (size_t distance = 1; distance < hadamard_width; distance *= 2) {
    for (size_t row = 0; row < hadamard_width; ++row) {
      if ((row & distance) != 0) continue;
      float* upper = &band.at(row, 0);
      float* lower = &band.at(row + distance, 0);
      for (size_t column = 0; column < band.columns; ++column) {
        const float sum = upper[column] + lower[column];
        lower[column] = upper[column] - lower[column];
        upper[column] = sum;
      }
    }
  }
  for (size_t row = 0; row < hadamard_width; ++row) {
    scale(1 / std::sqrt(float{hadamard_width}), {&band.at(row, 0), band.columns});
    hadamard_transform({&band.at(row, 0), band.columns});
  }
}

class CpuArithmetic final : public Arithmetic {
 public:
  explicit CpuArithmetic(int thread_count) : pool_(thread_count) {}

  Memory allocate(size_t bytes) override {
    Memory memory(static_cast<std::byte*>(std::calloc(bytes + 1, 1)), [](std::byte* start) { std::free(start); });
    if (memory == nullptr) throw std::bad_alloc();
    return memory;
  }
  void upload(std::byte* destination, std::span<const std::byte> source) override {
    std::ranges::copy(source, destination);
  }
  void download(std::span<std::byte> destination, const std::byte* source) override {
    std::copy_n(source, destination.size(), destination.data());
  }
  void wait() override {}
  std::shared_ptr<void> set_aside(size_t) override { return nullptr; }

  void widen(TensorType type, const std::byte* source, View target) override {
    each_run(target, [&](size_t row, size_t column, size_t count, Run& run) {
      decode_blocks(type, source + (row * target.columns + column) * block_geometry(type).bytes, {run.data(), count});
      for (size_t index = 0; index < count; ++index) target.at(row, column + index) = run[index];
    });
  }

  void narrow(ConstView source, std::byte* target) override {
    each_run(source, [&](size_t row, size_t column, size_t count, Run&) {
      auto* halves = reinterpret_cast<uint16_t*>(target) + row * source.columns + column;
      for (size_t index = 0; index < count; ++index) halves[index] = narrow_f16(source.at(row, column + index));
    });
  }

  void combine(View target, float kept, const Terms& terms) override {
    each_run(target, [&](size_t row, size_t column, size_t count, Run& run) {
      evaluate(terms, row, column, count, run);
      for (size_t index = 0; index < count; ++index) {
        float& value = target.at(row, column + index);
        value = kept == 0 ? run[index] : kept * value + run[index];
      }
    });
  }

  void add_row_sums(const Terms& terms, double* sums) override {
    each_run(terms.views[0], [&](size_t row, size_t column, size_t count, Run& run) {
      evaluate(terms, row, column, count, run);
      sums[row] += std::reduce(run.begin(), run.begin() + count, 0.0, std::plus<double>());
    });
  }

  void exponentiate(View values) override {
    transform(values, [](float value) { return std::exp(value); });
  }

  void round(View values, float step) override {
    transform(values, [step](float value) { return step * std::rint(value / step); });
  }

  void log_softmax(View values) override {
    for_each_row(pool_, values.rows, values.columns, [&](size_t row) {
      const std::span logits(&values.at(row, 0), values.columns);
      const float peak = std::ranges::max(logits);
      double sum = 0;
      for (const float logit : logits) sum += std::exp(logit - peak);
      const auto shift = static_cast<float>(std::log(sum));
      for (float& logit : logits) logit = logit - peak - shift;
    });
  }

  void mirror(View square) override {
    each_run(square, [&](size_t row, size_t first, size_t count, Run&) {
      for (size_t column = first; column < std::min(first + count, row); ++column) {
        square.at(row, column) = square.at(column, row);
      }
    });
  }

  void rotate(View values) override {
    pool_.for_each(values.rows / hadamard_width, [&](size_t band, int /*thread*/) {
      rotate_band(values.band(band * hadamard_width, hadamard_width));
    });
  }

  void multiply_add(float factor, ConstView left, ConstView right, View sum, Triangle wanted) override {
    const size_t across = divide_up(sum.columns, piece_columns);
    pool_.for_each(divide_up(sum.rows, piece_rows) * across, [&](size_t piece, int /*thread*/) {
      const size_t row = piece / across * piece_rows;
      const size_t rows = std::min(piece_rows, sum.rows - row);
      const size_t column = std::max(piece % across * piece_columns, wanted == Triangle::upper ? row : 0);
      const size_t end = std::min((piece % across + 1) * piece_columns, sum.columns);
      if (column >= end) return;
      multiply_piece(factor, left.band(row, rows), right.strip(column, end - column),
                     sum.part(row, rows, column, end - column));
    });
  }

  void add_token_products(ConstView left, ConstView right, View sum, Triangle wanted) override {
    multiply_add(1, left.transposed(), right, sum, wanted);
  }

  void factorize_leaf(View square) override {
    for (size_t pivot = 0; pivot < square.rows; ++pivot) {
      float* row = &square.at(pivot, 0);
      scale(1 / std::sqrt(row[pivot]), {row + pivot, square.rows - pivot});
      for (size_t later = pivot + 1; later < square.rows; ++later) {
        add_scaled(-row[later], row + later, square.rows - later, &square.at(later, later));
      }
    }
  }

  void solve_leaf(ConstView triangle, View values) override {
    pool_.for_each(divide_up(values.columns, piece_columns), [&](size_t piece, int /*thread*/) {
      const size_t column = piece * piece_columns;
      substitute(triangle, values.strip(column, std::min(piece_columns, values.columns - column)));
    });
  }

  void encode(int half_bits, View band, std::byte* tiles) override {
    constexpr size_t side = trellis_tile_side;
    pool_.for_each(band.columns / side, [&](size_t tile, int /*thread*/) {
      encode_tile(half_bits, band.strip(tile * side, side), tiles + tile * trellis_tile_bytes(half_bits));
    });
  }

 private:
  // Calls body(row, first column, count, scratch) for all of a shape. One thread takes the runs of a row, in order.
  template <typename Body>
  void each_run(ConstView shape, const Body& body) {
    for_each_row(pool_, divide_up(shape.rows, tile_rows), tile_rows * shape.columns, [&](size_t band) {
      Run run;
      for (size_t column = 0; column < shape.columns; column += tile_columns) {
        for (size_t row = band * tile_rows; row < std::min((band + 1) * tile_rows, shape.rows); ++row) {
          body(row, column, std::min(tile_columns, shape.columns - column), run);
        }
      }
    });
  }

  template <typename Function>
  void transform(View values, const Function& function) {
    each_run(values, [&](size_t row, size_t first, size_t count, Run&) {
      for (size_t column = first; column < first + count; ++column)
        values.at(row, column) = function(values.at(row, column));
    });
  }

  ThreadPool pool_;
};

}  // namespace

std::unique_ptr<Arithmetic> make_arithmetic(int thread_count) { return std::make_unique<CpuArithmetic>(thread_count); }

}  // namespace pergola::convert::cpu
