#include "convert/algebra.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "convert/vectors.h"
#include "core/error.h"
#include "core/numeric.h"

namespace pergola::convert {
namespace {

void factorize_by_halves(Arithmetic& arithmetic, View square) {
  if (square.rows <= leaf_rows) return arithmetic.factorize_leaf(square);
  const size_t head = round_up(square.rows / 2, leaf_rows);
  const size_t tail = square.rows - head;
  const View corner = square.part(0, head, 0, head);
  const View side = square.part(0, head, head, tail);
  const View rest = square.part(head, tail, head, tail);
  factorize_by_halves(arithmetic, corner);
  solve(arithmetic, corner.transposed(), side);
  arithmetic.multiply_add(-1, side.transposed(), side, rest, Triangle::upper);
  factorize_by_halves(arithmetic, rest);
}

}  // namespace

size_t padded(size_t size) { return round_up<size_t>(size, hadamard_width); }

Grid zeros(Arithmetic& arithmetic, size_t rows, size_t columns) {
  return {rows, columns, arithmetic.allocate(rows * columns * sizeof(float))};
}

Grid copy_of(Arithmetic& arithmetic, ConstView source, size_t columns) {
  Grid result = zeros(arithmetic, source.rows, std::max(columns, source.columns));
  arithmetic.combine(result.view().strip(0, source.columns), 0, Terms(1, source));
  return result;
}

Grid to_device(Arithmetic& arithmetic, std::span<const float> values, size_t rows) {
  Grid result = zeros(arithmetic, rows, values.size() / rows);
  arithmetic.upload(result.memory.get(), std::as_bytes(values));
  return result;
}

std::vector<float> to_host(Arithmetic& arithmetic, ConstView source) {
  std::vector<float> values(source.rows * source.columns);
  arithmetic.download(std::as_writable_bytes(std::span(values)), copy_of(arithmetic, source).memory.get());
  return values;
}

void load_weights(Arithmetic& arithmetic, const Matrix& matrix, size_t first_output, View target) {
  const size_t row_bytes = matrix.byte_count() / matrix.outputs;
  const size_t count = std::min(target.rows, matrix.outputs - first_output);
  const Memory stored = arithmetic.allocate(count * row_bytes);
  arithmetic.upload(stored.get(), matrix.bytes.subspan(first_output * row_bytes, count * row_bytes));
  arithmetic.widen(matrix.type, stored.get(), target.part(0, count, 0, matrix.inputs));
}

void multiply(Arithmetic& arithmetic, View values, ConstView first, ConstView second) {
  arithmetic.combine(values, 0, Terms(1, values, first, second));
}

void Sums::add(Arithmetic& arithmetic, const Terms& terms, size_t first) {
  arithmetic.add_row_sums(terms, reinterpret_cast<double*>(memory_.get()) + first);
}

std::vector<double> Sums::read(Arithmetic& arithmetic) const {
  std::vector<double> values(count_);
  arithmetic.download(std::as_writable_bytes(std::span(values)), memory_.get());
  return values;
}

std::vector<float> Sums::read_floats(Arithmetic& arithmetic) const {
  const std::vector<double> values = read(arithmetic);
  return {values.begin(), values.end()};
}

std::vector<double> row_sums(Arithmetic& arithmetic, const Terms& terms) {
  Sums sums(arithmetic, terms.views[0].rows);
  sums.add(arithmetic, terms);
  return sums.read(arithmetic);
}

double dot(Arithmetic& arithmetic, ConstView first, ConstView second) {
  const std::vector<double> sums = row_sums(arithmetic, Terms(1, first, second));
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void damp(Arithmetic& arithmetic, View square, double share) {
  const double mean = mean_of(to_host(arithmetic, square.diagonal()));
  arithmetic.combine(square.diagonal(), 1, Terms(static_cast<float>(share * mean)));
}

bool factorize(Arithmetic& arithmetic, View square) {
  factorize_by_halves(arithmetic, square);
  return std::ranges::all_of(to_host(arithmetic, square.diagonal()), [](float root) { return std::isfinite(root); });
}

Grid damped_factor(Arithmetic& arithmetic, const std::function<Grid()>& make) {
  for (const double share : {0.0, 1e-3, 1e-2, 1e-1, 1.0}) {
    Grid factor = make();
    if (share > 0) damp(arithmetic, factor, share);
    if (factorize(arithmetic, factor)) return factor;
  }
  fail("the model's activations or weights are too large to calibrate on");
}

void solve(Arithmetic& arithmetic, ConstView triangle, View values) {
  if (triangle.rows <= leaf_rows) return arithmetic.solve_leaf(triangle, values);
  // The known half comes first in a lower triangle, and last in an upper one.
  const bool is_lower = triangle.is_transposed();
  const size_t known_count = round_up(triangle.rows / 2, leaf_rows);
  const size_t open_count = triangle.rows - known_count;
  const size_t known = is_lower ? 0 : open_count;
  const size_t open = is_lower ? known_count : 0;
  solve(arithmetic, triangle.part(known, known_count, known, known_count), values.band(known, known_count));
  arithmetic.multiply_add(-1, triangle.part(open, open_count, known, known_count), values.band(known, known_count),
                          values.band(open, open_count), Triangle::both);
  solve(arithmetic, triangle.part(open, open_count, open, open_count), values.band(open, open_count));
}

}  // namespace pergola::convert
