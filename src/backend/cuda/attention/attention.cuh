#pragma once

#include "backend/backend.h"
#include "backend/cuda/operand.cuh"
#include "backend/cuda/product.cuh"
#include "backend/cuda/queue.cuh"
#include "backend/cuda/step_view.h"

namespace pergola::cuda {

struct AttentionCall {
  StepView step;
  AttentionLayer layer;
  float epsilon = 0;
  int context = 0;  // WorkspaceShape's.
  ProductView queries, keys, values;
  OperandView output;            // With null `values`, only the cache is filled.
  std::byte* scratch = nullptr;  // attention_scratch_bytes, holding anything.
};

// Backend::attend and Backend::settle. The queue must be fenced between them, as `attend` reads the cache early.
void attend(const Queue& queue, const AttentionCall& call);
void settle_pages(const Queue& queue, const StepView& step, const AttentionLayer& first, int layer_count);

}  // namespace pergola::cuda
