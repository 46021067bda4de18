#pragma once

#include <cstddef>
#include <span>

#include "backend/backend.h"
#include "backend/cpu/rows.h"

namespace pergola::cpu {

// The buffers whose size follows the model and the step. Each thread also has a little scratch memory of its own,
// which like its stack lies outside the reserve.
struct Workspace {
  // Lays the buffers out from `memory`. With null it only finds `bytes`.
  Workspace(const WorkspaceShape& shape, std::byte* memory);

  size_t row_count;
  Rows embeddings, residual, emitted;  // With no gaps between rows.
  Rows operand, products, logits;
  std::span<std::byte> quantized_operand;
  float* attention_scratch;
  float* mixture_scratch;
  std::span<std::byte> tower;
  size_t bytes = 0;
};

}  // namespace pergola::cpu
