#include <algorithm>

#include "backend/cuda/matrix/fused.cuh"
#include "backend/cuda/projector.cuh"

namespace pergola::cuda {
namespace {

// An operand that has no place yet.
OperandView form_of(const DeviceMatrix& matrix, int row_capacity, bool bytes) {
  return {.input_scales = matrix.input_scales,
          .row_capacity = row_capacity,
          .group_count = matrix.shape.group_count(),
          .form = bytes ? OperandForm::bytes : OperandForm::halves};
}

OperandView narrow_form(const DeviceMatrix& matrix, int row_count) {
  return form_of(matrix, round_up(row_count, narrow_rows), matrix.shape.sums_bytes());
}

OperandView fused_form(const DeviceMatrix& matrix, int row_count, bool allows_bytes) {
  OperandView view = form_of(matrix, round_up(row_count, wide_tile), allows_bytes && matrix.shape.sums_bytes());
  view.by_words = true;
  return view;
}

OperandView placed(OperandView view, bool has_group_scales, std::span<std::byte>& space) {
  const size_t groups = static_cast<size_t>(view.row_capacity) * view.group_count;
  view.values = take(space, groups * group_size * (view.form == OperandForm::bytes ? 1 : 2));
  if (has_group_scales) view.group_scales = take<float2>(space, groups);
  return view;
}

// Matrices share an operand if `form` gives them the same. The operands are wide if there is space for row `scales`.
template <typename Form>
Operands place_operands(std::span<const DeviceMatrix> matrices, std::span<std::byte>& space,
                        std::span<std::byte>* scales, const Form& form) {
  Operands result;
  for (size_t i = 0; i < matrices.size(); ++i) {
    const OperandView view = form(matrices[i]);
    const auto* twin = std::find_if(result.views, result.views + result.count, [&](const OperandView& other) {
      return other.input_scales == view.input_scales && other.form == view.form && other.by_words == view.by_words;
    });
    result.view_of_matrix[i] = static_cast<int>(twin - result.views);
    if (result.view_of_matrix[i] == result.count) result.views[result.count++] = placed(view, scales == nullptr, space);
  }
  if (scales != nullptr) result.row_scales = take<float>(*scales, result.count * result.views[0].row_capacity);
  return result;
}

}  // namespace

OperandView narrow_operand(const DeviceMatrix& matrix, int row_count, std::span<std::byte>& space) {
  return placed(narrow_form(matrix, row_count), true, space);
}

void Projector::count_weights(const CudaProjection& projection) {
  for (const DeviceMatrix& matrix : projection.matrices) {
    coarse_lead_ += int64_t{matrix.shape.outputs} * matrix.shape.inputs * (matrix.shape.coarse() ? 1 : -1);
  }
}

InlineRouter Projector::inline_router(const CudaProjection& projection) const {
  const auto plain = [](const DeviceMatrix& matrix) { return matrix.shape.type == TensorType::f16; };
  const PackedShape& shape = projection.matrices[0].shape;
  if (!projection.routes || !std::ranges::all_of(projection.matrices, plain) ||
      shape.tile_count() > InlineRouter::max_tiles)
    return {};
  return {projection.matrices[0].weights, projection.matrices[1].weights,
          reinterpret_cast<float*>(workspace_.router_sums.data()), shape.tile_count(),
          shape.padded_outputs() + group_size};
}

// GGUF files mix types, and the error of the whole is that of the coarse majority.
bool Projector::allows_bytes(const DeviceMatrix& matrix) const {
  if (matrix.shape.sums_bytes()) return eight_bit_prefill_ && matrix.shape.coarse();
  return eight_bit_prefill_ && matrix.peaks != nullptr && (matrix.shape.rotated() || coarse_lead_ > 0);
}

OperandView Projector::wide_form(const DeviceMatrix& matrix, int row_count) const {
  const bool bytes = allows_bytes(matrix);
  const int most = !bytes                      ? fused_rows_against_halves
                   : matrix.shape.sums_bytes() ? fused_rows_in_bytes
                                               : fused_rows_against_bytes;
  if (row_count <= most || matrix.shape.outputs <= fused_tile) return fused_form(matrix, row_count, bytes);
  return form_of(matrix, round_up(row_count, wide_tile), bytes);
}

Operands Projector::fused_operands(std::span<const DeviceMatrix> matrices, int row_count, bool in_halves,
                                   std::span<std::byte>& space, std::span<std::byte>& scales) const {
  return place_operands(matrices, space, &scales, [&](const DeviceMatrix& matrix) {
    return fused_form(matrix, row_count, !in_halves && allows_bytes(matrix));
  });
}

Operands Projector::operands(const CudaProjection& projection, int row_count, bool wide) const {
  if (const InlineRouter router = inline_router(projection); router.sums != nullptr && !wide) return {.router = router};
  std::span<std::byte> space = workspace_.operands;
  std::span<std::byte> scales = workspace_.row_scales;
  return place_operands(projection.matrices, space, wide ? &scales : nullptr, [&](const DeviceMatrix& matrix) {
    return wide ? wide_form(matrix, row_count) : narrow_form(matrix, row_count);
  });
}

Products Projector::multiply(const Queue& queue, const CudaProjection& projection, int row_count, bool wide,
                             std::span<const int32_t> groups) const {
  const Operands inputs = operands(projection, row_count, wide);
  const size_t count = projection.matrices.size();
  Products products;
  if (const InlineRouter& router = inputs.router; router.sums != nullptr) {
    for (size_t i = 0; i < count; ++i) {
      const PackedShape& shape = projection.matrices[i].shape;
      products[i] = {.sums = router.sums + i * (router.stride - group_size),
                     .stride = router.stride,
                     .part_count = shape.group_count(),
                     .part_stride = row_count * router.stride,
                     .output_count = shape.outputs};
    }
    return products;
  }
  if (!wide) {
    std::array<NarrowTask, max_siblings> tasks;
    for (size_t i = 0; i < count; ++i) {
      tasks[i] = {.matrix = projection.matrices[i],
                  .operand = inputs.of_matrix(i),
                  .row_count = row_count,
                  .groups = groups.empty() ? nullptr : groups.data(),
                  .group_count = static_cast<int>(groups.size())};
    }
    multiply_narrow(queue, std::span(tasks).first(count), workspace_.products, products);
    return products;
  }
  std::span<std::byte> space = workspace_.products;
  std::array<FusedTask, max_siblings> fused;
  size_t fused_count = 0;
  for (size_t i = 0; i < count; ++i) {
    const DeviceMatrix& matrix = projection.matrices[i];
    const OperandView& operand = inputs.of_matrix(i);
    if (operand.by_words) {
      fused[fused_count++] = {.matrix = matrix, .operand = operand, .row_count = row_count, .product = &products[i]};
      continue;
    }
    std::span<std::byte> scratch = workspace_.scratch;
    const size_t expanded =
        static_cast<size_t>(round_up(matrix.shape.outputs, wide_tile)) * operand.group_count * group_size;
    products[i] = multiply_wide(queue, matrix, operand, row_count,
                                take(scratch, expanded * (operand.form == OperandForm::bytes ? 1 : 2)),
                                take(space, sizeof(__half) * row_count * matrix.shape.padded_outputs()));
  }
  multiply_fused(queue, std::span(fused).first(fused_count), space, workspace_.scratch);
  for (size_t i = 0; i < count; ++i) products[i].row_scales = inputs.row_scales_of_matrix(i);
  return products;
}

}  // namespace pergola::cuda
