#pragma once

#include "backend/backend.h"
#include "backend/cuda/operand.cuh"
#include "backend/cuda/product.cuh"
#include "backend/cuda/queue.cuh"
#include "backend/cuda/step_view.h"

namespace pergola::cuda {

struct DeltaCall {
  StepView step;
  DeltaLayer layer;
  float epsilon = 0;
  ProductView mixed, gate, a, b;  // Of in_proj_qkv, in_proj_z, in_proj_a and in_proj_b.
  OperandView output;
  std::byte* scratch = nullptr;  // delta_scratch_bytes, holding anything.
};

// Backend::recur and Backend::settle.
void recur(const Queue& queue, const DeltaCall& call);
void settle_states(const Queue& queue, const StepView& step, const DeltaLayer& layer);

}  // namespace pergola::cuda
