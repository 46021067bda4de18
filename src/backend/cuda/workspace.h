#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "backend/backend.h"
#include "backend/cuda/matrix/packing.h"
#include "backend/cuda/step_view.h"
#include "core/error.h"

namespace pergola::cuda {

inline constexpr int max_vocabulary_groups = 4096;

// The largest piece in which bytes travel between pageable memory and the card.
inline constexpr size_t transfer_bytes = size_t{32} << 20;

// What the host writes of a step, and a kernel copies to the device. The rows follow.
struct StepHeader {
  DeviceRun runs[max_decode_rows];
  int32_t outputs[max_decode_rows];
  int32_t vocabulary_groups[max_vocabulary_groups];
};

inline constexpr int max_narrow_rows = max_decode_rows;

// Whether a step's rows have one scale each, for the fused or the wide matrix kernel, and are sorted by expert.
constexpr bool is_wide(StepKind kind, int row_count) { return kind == StepKind::prefill && row_count > narrow_rows; }

// Among sorted rows, each expert's start at a multiple of this, which is the period of an operand's swizzle.
inline constexpr int expert_alignment = 8;

// The most rows that a step's routed experts take when they are sorted.
constexpr int routed_rows(const ExpertConfig& experts, int row_count) {
  return round_up(row_count * experts.chosen + experts.count * (expert_alignment - 1), wide_tile);
}

// The parts of a back end's scratch memory: first their sizes, then where they are.
template <typename Part>
struct WorkspaceParts {
  Part step;
  Part page_table;
  Part grids;
  Part embeddings;  // Of a step of few rows, which outlive the residual.
  Part residual;
  Part square_sums;
  Part row_scales;
  Part routing;
  Part router_sums;
  Part plain_operand;
  Part operands;
  Part products;
  Part scratch;  // For whichever op is running.

  template <typename Other, typename Function>
  WorkspaceParts<Other> map(const Function& function) const {
    return {function(step),        function(page_table),    function(grids),      function(embeddings),
            function(residual),    function(square_sums),   function(row_scales), function(routing),
            function(router_sums), function(plain_operand), function(operands),   function(products),
            function(scratch)};
  }
};

using Workspace = WorkspaceParts<std::span<std::byte>>;

// Takes `count` values from the front of `space`.
template <typename Value = std::byte>
Value* take(std::span<std::byte>& space, size_t count) {
  const size_t bytes = round_up<size_t>(count * sizeof(Value), 16);
  if (bytes > space.size()) fail("the workspace is too small for a projection: its shape is not the model's");
  return reinterpret_cast<Value*>(std::exchange(space, space.subspan(bytes)).data());
}

WorkspaceParts<size_t> workspace_sizes(const WorkspaceShape& shape);

int max_step_rows(const WorkspaceShape& shape);
int pages_per_slot(const WorkspaceShape& shape);

// The one allocation that holds `count` matrices of a shape: their weights, then input scales, then output scales.
size_t stack_bytes(const PackedShape& shape, size_t count);

}  // namespace pergola::cuda
