#include "backend/cuda/workspace.h"

#include <algorithm>

#include "backend/cuda/attention/scratch.h"
#include "backend/cuda/delta/scratch.h"
#include "backend/cuda/entry.h"
#include "backend/cuda/sampling/scratch.h"

namespace pergola::cuda {
namespace {

constexpr size_t half_bytes = 2;

size_t padded(int width) { return round_up(width, wide_tile); }
size_t aligned(size_t bytes) { return round_up(bytes, allocation_alignment); }

// The widths of the widest things that a step handles.
struct Widths {
  size_t hidden, mixed, operand, product, matrix;
};

Widths widths_of(const ModelConfig& config) {
  const size_t hidden = padded(config.hidden_size);
  const size_t feed_forward = padded(config.feed_forward_size);
  const AttentionConfig& attention = config.attention;
  const size_t queries = padded(attention.head_count * attention.head_size * (attention.gated ? 2 : 1));
  const size_t keys = padded(attention.kv_head_count * attention.head_size);
  const size_t delta_values = padded(config.delta.value_head_count * delta_head_size);
  const size_t delta_channels = delta_values + padded(2 * config.delta.key_head_count * delta_head_size);
  const size_t mixed = std::max(padded(attention.head_count * attention.head_size), delta_values);
  return {
      .hidden = hidden,
      .mixed = mixed,
      .operand = std::max({4 * hidden, feed_forward, mixed}),
      .product = std::max({hidden, 2 * feed_forward, queries + 2 * keys, delta_channels + delta_values + 2 * padded(1),
                           padded(config.experts.count) + padded(1)}),
      .matrix = std::max({2 * hidden, feed_forward, queries, delta_channels, padded(config.experts.count)})};
}

// A row of the narrow kernel's sums: each block leaves a part of one strip, and each strip has at most two parts more.
size_t narrow_product_bytes(size_t outputs) { return (size_t{max_narrow_blocks} * 256 + 2 * outputs) * sizeof(float); }

}  // namespace

int max_step_rows(const WorkspaceShape& shape) { return std::max(shape.prefill_rows, max_decode_rows); }
int pages_per_slot(const WorkspaceShape& shape) { return divide_up(shape.context + max_tree_rows, page_tokens) + 1; }

WorkspaceParts<size_t> workspace_sizes(const WorkspaceShape& shape) {
  const ModelConfig& config = shape.config;
  const ExpertConfig& experts = config.experts;
  const Widths widths = widths_of(config);
  const size_t rows = max_step_rows(shape);
  const size_t capacity = round_up<size_t>(rows, wide_tile);
  const size_t routed = routed_rows(experts, static_cast<int>(rows));
  const size_t expert_width = std::max({widths.hidden, padded(experts.width), padded(experts.shared_width)});
  const size_t expert_values = experts.count == 0 ? 0 : (routed + capacity) * expert_width;
  const size_t expert_outputs = std::max(widths.hidden, 2 * padded(std::max(experts.width, experts.shared_width)));
  const size_t narrow_outputs = std::max(
      {widths.product, shape.has_head ? padded(config.vocabulary_size) : 0, (experts.chosen + 1) * expert_outputs});

  const size_t expanded_bytes = rows > fused_rows_against_halves ? half_bytes : rows > fused_rows_against_bytes ? 1 : 0;

  WorkspaceParts<size_t> sizes = {};
  sizes.step = sizeof(StepHeader) + rows * sizeof(DeviceRow);
  sizes.page_table = static_cast<size_t>(shape.slot_count) * pages_per_slot(shape) * sizeof(int32_t);
  sizes.grids = 128 << 10;
  sizes.embeddings = max_narrow_rows * widths.hidden * sizeof(float);
  sizes.residual = rows * widths.hidden * sizeof(float);
  sizes.square_sums = 2 * rows * max_hidden_groups * sizeof(float);
  sizes.row_scales = 4 * capacity * sizeof(float);
  sizes.routing = experts.count == 0 ? 0 : (8 * routed + 4 * capacity + 4 * experts.count) * sizeof(int32_t);
  sizes.router_sums = experts.count == 0 ? 0
                                         : widths.hidden / group_size * max_narrow_rows *
                                               (padded(experts.count) + group_size) * sizeof(float);
  sizes.plain_operand = rows * widths.mixed * half_bytes;
  // A group's scales add a 32nd.
  sizes.operands = std::max(capacity * widths.operand, 2 * expert_values) * half_bytes * 33 / 32;
  sizes.products = std::max({rows * widths.product * half_bytes, max_narrow_rows * narrow_product_bytes(narrow_outputs),
                             experts.count == 0 ? 0 : (routed + rows) * expert_outputs * half_bytes});
  sizes.scratch =
      std::max({transfer_bytes, widths.hidden * widths.matrix * expanded_bytes, attention_scratch_bytes(shape),
                delta_scratch_bytes(shape), shape.has_head ? sampling_scratch_bytes(shape) : 0});
  // The vision tower borrows the last four parts, which lie side by side and keep nothing from step to step.
  const size_t before_scratch = sizes.plain_operand + sizes.operands + sizes.products;
  sizes.scratch = std::max(before_scratch + sizes.scratch, shape.tower_bytes) - before_scratch;
  return sizes;
}

size_t stack_bytes(const PackedShape& shape, size_t count) {
  return aligned(count *
                 (shape.weight_bytes() + (shape.input_scale_count() + shape.output_scale_count()) * half_bytes));
}

size_t footprint(const WorkspaceShape& shape) {
  size_t total = 0;
  workspace_sizes(shape).map<size_t>([&](size_t bytes) { return total += aligned(bytes); });
  return total;
}

size_t footprint(std::span<const Matrix> projection) {
  size_t total = 0;
  for (const Matrix& matrix : projection) {
    const PackedShape shape = packed_shape(matrix);
    total += stack_bytes(shape, 1) + aligned(shape.peak_count() * sizeof(float));
  }
  return total;
}

size_t footprint(const ExpertMatrices& experts) {
  size_t total = stack_bytes(packed_shape(experts.router), 1) + stack_bytes(packed_shape(experts.shared_gate), 1);
  for (const std::vector<Matrix>* list : {&experts.gates, &experts.ups, &experts.downs}) {
    total += stack_bytes(packed_shape(list->front()), list->size() - 1) + stack_bytes(packed_shape(list->back()), 1);
  }
  return total;
}

}  // namespace pergola::cuda
