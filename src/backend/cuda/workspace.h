#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/backend.h"
#include "backend/cuda/matrix/packing.h"
#include "backend/cuda/step_view.h"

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

// Steps of more rows than this use the wide matrix kernel, and sort their rows by expert.
inline constexpr int max_narrow_rows = max_decode_rows;

// The rows that a step gives its routed experts: one per choice, and when they are sorted, padding to whole batches.
constexpr int routed_rows(const ExpertConfig& experts, int row_count) {
  const int padding = row_count > max_narrow_rows ? experts.count * (narrow_rows - 1) : 0;
  return round_up(row_count * experts.chosen + padding, narrow_rows);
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
  Part plain_operand;
  Part operands;
  Part products;
  Part scratch;  // For whichever op is running.

  template <typename Other, typename Function>
  WorkspaceParts<Other> map(const Function& function) const {
    return {function(step),          function(page_table),  function(grids),      function(embeddings),
            function(residual),      function(square_sums), function(row_scales), function(routing),
            function(plain_operand), function(operands),    function(products),   function(scratch)};
  }
};

using Workspace = WorkspaceParts<std::span<std::byte>>;

WorkspaceParts<size_t> workspace_sizes(const WorkspaceShape& shape);

int max_step_rows(const WorkspaceShape& shape);
int pages_per_slot(const WorkspaceShape& shape);

// The one allocation that holds `count` matrices of a shape: their weights, then input scales, then output scales.
size_t stack_bytes(const PackedShape& shape, size_t count);

}  // namespace pergola::cuda
