#include "backend/cuda/delta/scratch.h"

#include "backend/cuda/delta/records.h"

namespace pergola::cuda {

size_t delta_scratch_bytes(const WorkspaceShape& shape) {
  const DeltaConfig& config = shape.config.delta;
  return divide_up(shape.prefill_rows, delta::chunk_rows) *
         (config.key_head_count * sizeof(delta::KeyChunk) + config.value_head_count * sizeof(delta::ValueChunk));
}

}  // namespace pergola::cuda
