#include "backend/cuda/vision/layout.h"

#include "backend/cuda/workspace.h"

namespace pergola::cuda {
namespace {

constexpr size_t half_bytes = 2;
// Smaller chunks would leave tensor cores idle.
constexpr size_t least_chunk_patches = 1024;

size_t aligned(size_t bytes) { return round_up(bytes, allocation_alignment); }
size_t vector_bytes(size_t count) { return aligned(round_up<size_t>(count, group_size) * sizeof(float)); }
size_t row_bytes(int width) { return round_up(width, group_size) * half_bytes; }

size_t matrix_bytes(const Matrix& matrix) {
  return stack_bytes(packed_shape(matrix), 1) + aligned(grid_bytes(matrix.type)) + vector_bytes(matrix.outputs);
}

}  // namespace

size_t part_bytes(const TowerPart& part) {
  size_t bytes = matrix_bytes(part.output) + 2 * vector_bytes(part.norm_weight.size()) +
                 vector_bytes(static_cast<size_t>(part.positions.outputs) * part.positions.inputs);
  for (const Matrix& matrix : part.inputs) bytes += matrix_bytes(matrix);
  return bytes;
}

size_t expanded_bytes(const Matrix& matrix) { return round_up(matrix.outputs, wide_tile) * row_bytes(matrix.inputs); }

TowerLayout::TowerLayout(const TowerWeights& tower, int patch_count)
    : padded_patches(round_up(patch_count, tower_key_chunk)),
      residual_bytes(aligned(sizeof(float) * patch_count * tower.config.width)),
      // The pixels wait here too, until the embedding has read them.
      side_bytes(aligned(half_bytes * padded_patches * tower.config.head_count * tower_head_pitch)) {
  for (const TowerPart& part : tower.parts) {
    if (part.kind != TowerPart::Kind::merger) slot_bytes = std::max(slot_bytes, part_bytes(part));
  }
}

size_t TowerLayout::expanded(const TowerPart& part) const {
  return part.kind == TowerPart::Kind::merger ? slot(0) + part_bytes(part) : heads(3);
}

size_t TowerLayout::chunk(const TowerPart& part) const {
  return expanded(part) +
         std::max(expanded_bytes(part.output), part.inputs.empty() ? 0 : expanded_bytes(part.inputs.front()));
}

size_t operand_row_bytes(const TowerPart& part) {
  size_t bytes = 0;
  for (const Matrix& matrix : part.inputs) bytes += row_bytes(matrix.inputs);
  return std::max(bytes, row_bytes(part.output.inputs));
}

size_t product_row_bytes(const TowerPart& part) {
  size_t bytes = 0;
  for (const Matrix& matrix : part.inputs) bytes += row_bytes(matrix.outputs);
  return std::max(bytes, row_bytes(part.output.outputs));
}

size_t tower_bytes(const TowerWeights& tower, int max_tokens) {
  const TowerLayout layout(tower, max_tokens * cell_patches);
  size_t bytes = 0;
  for (const TowerPart& part : tower.parts) {
    const size_t rows = least_chunk_patches / part.row_patches();
    bytes = std::max({bytes, transfer_bytes + part_bytes(part),
                      layout.chunk(part) + rows * (operand_row_bytes(part) + product_row_bytes(part))});
  }
  return bytes;
}

}  // namespace pergola::cuda
