#pragma once

#include "backend/cuda/rows.cuh"

namespace pergola::cuda {

// A norm and its product with a router in one kernel. A mixture's decode step is bound by its number of kernels.
void prepare_logits(const Queue& queue, int row_count, const NormSource& source, const InlineRouter& router);

}  // namespace pergola::cuda
