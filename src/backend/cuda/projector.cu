#include "backend/cuda/matrix/wide.cuh"
#include "backend/cuda/projector.cuh"
#include "core/error.h"

namespace pergola::cuda {
namespace {

std::byte* take(std::span<std::byte>& space, size_t bytes) {
  if (bytes > space.size()) fail("the workspace is too small for a projection: its shape is not the model's");
  std::byte* start = space.data();
  space = space.subspan(bytes);
  return start;
}

OperandView take_operand(const DeviceMatrix& matrix, int row_capacity, bool bytes, std::span<std::byte>& space) {
  const int group_count = matrix.shape.group_count();
  return {.values = take(space, static_cast<size_t>(row_capacity) * group_count * group_size * (bytes ? 1 : 2)),
          .input_scales = matrix.input_scales,
          .row_capacity = row_capacity,
          .group_count = group_count,
          .form = bytes ? OperandForm::bytes : OperandForm::halves};
}

}  // namespace

OperandView narrow_operand(const DeviceMatrix& matrix, int row_count, std::span<std::byte>& space) {
  OperandView view = take_operand(matrix, round_up(row_count, narrow_rows), matrix.shape.sums_bytes(), space);
  view.group_scales = reinterpret_cast<float2*>(take(space, sizeof(float2) * view.row_capacity * view.group_count));
  return view;
}

OperandView Projector::wide_operand(const DeviceMatrix& matrix, int row_count, std::span<std::byte>& space) const {
  // Bytes add an error of 1.2% of the output. Four bits cost about 7%, whose square is thirty times as much.
  const bool bytes = eight_bit_prefill_ && matrix.shape.sums_bytes() && matrix.shape.half_bits <= 8;
  return take_operand(matrix, round_up(row_count, wide_tile), bytes, space);
}

Operands Projector::operands(const CudaProjection& projection, int row_count) const {
  const bool wide = row_count > max_narrow_rows;
  Operands result;
  if (wide) result.row_scales = reinterpret_cast<float*>(workspace_.row_scales.data());
  std::span<std::byte> space = workspace_.operands;
  int shared = -1;
  for (size_t i = 0; i < projection.matrices.size(); ++i) {
    const DeviceMatrix& matrix = projection.matrices[i];
    if (!matrix.shape.rotated() && shared >= 0) {
      result.view_of_matrix[i] = shared;
      continue;
    }
    if (!matrix.shape.rotated()) shared = result.count;
    result.view_of_matrix[i] = result.count;
    result.views[result.count++] =
        wide ? wide_operand(matrix, row_count, space) : narrow_operand(matrix, row_count, space);
  }
  return result;
}

Products Projector::multiply(const Queue& queue, const CudaProjection& projection, int row_count,
                             std::span<const int32_t> groups) const {
  const Operands inputs = operands(projection, row_count);
  const size_t count = projection.matrices.size();
  Products products;
  if (inputs.row_scales == nullptr) {
    std::array<NarrowTask, max_siblings> tasks;
    for (size_t i = 0; i < count; ++i) {
      tasks[i] = {.matrix = projection.matrices[i],
                  .operand = inputs.views[inputs.view_of_matrix[i]],
                  .row_count = row_count,
                  .groups = groups.empty() ? nullptr : groups.data(),
                  .group_count = static_cast<int>(groups.size())};
    }
    multiply_narrow(queue, std::span(tasks).first(count), false, workspace_.products, products);
    return products;
  }
  std::span<std::byte> space = workspace_.products;
  for (size_t i = 0; i < count; ++i) {
    const DeviceMatrix& matrix = projection.matrices[i];
    const OperandView& operand = inputs.views[inputs.view_of_matrix[i]];
    std::span<std::byte> scratch = workspace_.scratch;
    const size_t expanded =
        static_cast<size_t>(round_up(matrix.shape.outputs, wide_tile)) * operand.group_count * group_size;
    products[i] = multiply_wide(queue, matrix, operand, row_count, take(scratch, expanded * sizeof(__half)),
                                take(space, sizeof(__half) * row_count * matrix.shape.padded_outputs()));
    products[i].row_scales = inputs.row_scales + inputs.view_of_matrix[i] * operand.row_capacity;
  }
  return products;
}

}  // namespace pergola::cuda
