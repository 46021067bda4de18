#include "backend/cuda/sampling/scratch.h"

#include "backend/cuda/sampling/records.h"

namespace pergola::cuda {

size_t sampling_scratch_bytes(const WorkspaceShape& shape) {
  if (!shape.has_head) return 0;
  return sizeof(float) * max_decode_rows * sampling::draw_floats(divide_up(shape.config.vocabulary_size, group_size));
}

}  // namespace pergola::cuda
