#include "formats/matrix_cut.h"

#include <algorithm>

#include "core/error.h"
#include "core/numeric.h"
#include "formats/trellis.h"

namespace pergola {
namespace {

int size_of(const Matrix& matrix, MatrixSide side) {
  return side == MatrixSide::outputs ? matrix.outputs : matrix.inputs;
}

// The stored bytes are this many lines, each of which runs along the whole side.
size_t line_count(const Matrix& matrix, MatrixSide side) {
  if (matrix.type != TensorType::exl3) return side == MatrixSide::inputs ? matrix.outputs : 1;
  return side == MatrixSide::outputs ? round_up(matrix.inputs, hadamard_width) / trellis_tile_side : 1;
}

}  // namespace

int cut_alignment(const Matrix& matrix, MatrixSide side) {
  if (matrix.type == TensorType::exl3) return hadamard_width;
  if (side == MatrixSide::outputs) return 1;
  return matrix.type == TensorType::exl3_embedding ? embedding_record_weights : block_geometry(matrix.type).weights;
}

bool can_cut(const Matrix& matrix, const MatrixCut& cut) {
  const int alignment = cut_alignment(matrix, cut.side);
  const int size = size_of(matrix, cut.side);
  return size % alignment == 0 && std::ranges::all_of(cut.intervals, [&](Interval interval) {
           return interval.first % alignment == 0 && interval.count % alignment == 0 &&
                  interval.first + interval.count <= size;
         });
}

Matrix cut_shape(const Matrix& matrix, const MatrixCut& cut) {
  const bool cuts_outputs = cut.side == MatrixSide::outputs;
  if (!can_cut(matrix, cut)) {
    fail("the {} {} of {} can be cut only at multiples of {}", size_of(matrix, cut.side),
         cuts_outputs ? "outputs" : "inputs", matrix.name, cut_alignment(matrix, cut.side));
  }
  Matrix part = matrix;
  part.bytes = {};
  part.synthetic.reset();
  int& size = cuts_outputs ? part.outputs : part.inputs;
  size = 0;
  for (const Interval& interval : cut.intervals) size += interval.count;
  std::vector<float>& scales = cuts_outputs ? part.output_scales : part.input_scales;
  if (!scales.empty()) scales = cut_values(scales, cut.intervals);
  return part;
}

std::vector<std::byte> cut_bytes(const Matrix& matrix, const MatrixCut& cut) {
  std::vector<std::byte> bytes(cut_shape(matrix, cut).byte_count());
  const size_t lines = line_count(matrix, cut.side);
  const size_t line_bytes = matrix.byte_count() / lines;
  const auto bytes_of = [&](int count) { return line_bytes * count / size_of(matrix, cut.side); };
  std::span<std::byte> rest = bytes;
  for (size_t line = 0; line < lines; ++line) {
    for (const Interval& interval : cut.intervals) {
      read_bytes(matrix, line * line_bytes + bytes_of(interval.first), rest.first(bytes_of(interval.count)));
      rest = rest.subspan(bytes_of(interval.count));
    }
  }
  return bytes;
}

std::vector<float> cut_values(std::span<const float> values, std::span<const Interval> intervals) {
  std::vector<float> part;
  for (const Interval& interval : intervals) {
    const std::span<const float> run = values.subspan(interval.first, interval.count);
    part.insert(part.end(), run.begin(), run.end());
  }
  return part;
}

}  // namespace pergola
