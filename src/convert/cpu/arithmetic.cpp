#include "convert/arithmetic.h"

#include <algorithm>
#include <cmath>

#include "convert/cpu/products.h"
#include "convert/cpu/viterbi.h"
#include "core/numeric.h"
#include "core/thread_pool.h"
#include "formats/trellis.h"

namespace pergola::convert {
namespace {

// Triangles of this size are done by row operations, and all the rest by products.
constexpr size_t block = 64;

bool is_lower(ConstView triangle) { return triangle.column_step != 1; }

bool factorize_block(View square) {
  for (size_t pivot = 0; pivot < square.rows; ++pivot) {
    float* row = &square.at(pivot, 0);
    if (!(row[pivot] > 0 && std::isfinite(row[pivot]))) return false;
    scale(1 / std::sqrt(row[pivot]), {row + pivot, square.rows - pivot});
    for (size_t later = pivot + 1; later < square.rows; ++later) {
      add_scaled(-row[later], row + later, square.rows - later, &square.at(later, later));
    }
  }
  return true;
}

void substitute(ConstView triangle, View values) {
  const auto in_order = [&](size_t index) { return is_lower(triangle) ? index : triangle.rows - 1 - index; };
  for (size_t index = 0; index < triangle.rows; ++index) {
    const size_t row = in_order(index);
    for (size_t done = 0; done < index; ++done) {
      add_scaled(-triangle.at(row, in_order(done)), &values.at(in_order(done), 0), values.columns, &values.at(row, 0));
    }
    scale(1 / triangle.at(row, row), {&values.at(row, 0), values.columns});
  }
}

class CpuArithmetic final : public Arithmetic {
 public:
  explicit CpuArithmetic(int thread_count) : pool_(thread_count) {}

  void multiply_add(float factor, ConstView left, ConstView right, View sum, Triangle wanted) override {
    const size_t across = divide_up(sum.columns, piece_columns);
    pool_.for_each(divide_up(sum.rows, piece_rows) * across, [&](size_t piece, int /*thread*/) {
      const size_t row = piece / across * piece_rows;
      const size_t rows = std::min(piece_rows, sum.rows - row);
      const size_t column = std::max(piece % across * piece_columns, wanted == Triangle::upper ? row : 0);
      const size_t end = std::min((piece % across + 1) * piece_columns, sum.columns);
      if (column >= end) return;
      multiply_piece(factor, left.band(row, rows), right.part(0, right.rows, column, end - column),
                     sum.part(row, rows, column, end - column));
    });
  }

  bool factorize(View square) override {
    if (square.rows <= block) return factorize_block(square);
    const size_t head = round_up(square.rows / 2, block);
    const size_t tail = square.rows - head;
    const View corner = square.part(0, head, 0, head);
    const View side = square.part(0, head, head, tail);
    const View rest = square.part(head, tail, head, tail);
    if (!factorize(corner)) return false;
    solve(corner.transposed(), side);
    multiply_add(-1, side.transposed(), side, rest, Triangle::upper);
    return factorize(rest);
  }

  void solve(ConstView triangle, View values) override {
    if (triangle.rows <= block) {
      pool_.for_each(divide_up(values.columns, piece_columns), [&](size_t piece, int /*thread*/) {
        const size_t column = piece * piece_columns;
        substitute(triangle, values.part(0, values.rows, column, std::min(piece_columns, values.columns - column)));
      });
      return;
    }
    // The known half comes first in a lower triangle, and last in an upper one.
    const size_t known_count = round_up(triangle.rows / 2, block);
    const size_t open_count = triangle.rows - known_count;
    const size_t known = is_lower(triangle) ? 0 : open_count;
    const size_t open = is_lower(triangle) ? known_count : 0;
    solve(triangle.part(known, known_count, known, known_count), values.band(known, known_count));
    multiply_add(-1, triangle.part(open, open_count, known, known_count), values.band(known, known_count),
                 values.band(open, open_count), Triangle::both);
    solve(triangle.part(open, open_count, open, open_count), values.band(open, open_count));
  }

  void encode(int half_bits, View band, std::span<std::byte> tiles) override {
    constexpr size_t side = trellis_tile_side;
    pool_.for_each(band.columns / side, [&](size_t tile, int /*thread*/) {
      encode_tile(half_bits, band.part(0, side, tile * side, side), &tiles[tile * trellis_tile_bytes(half_bits)]);
    });
  }

 private:
  ThreadPool pool_;
};

}  // namespace

std::unique_ptr<Arithmetic> make_cpu_arithmetic(int thread_count) {
  return std::make_unique<CpuArithmetic>(thread_count);
}

}  // namespace pergola::convert
