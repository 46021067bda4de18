#pragma once

#include <memory>
#include <span>

#include "backend/backend.h"
#include "backend/cuda/product.cuh"
#include "backend/cuda/queue.cuh"

namespace pergola::cuda {

struct SampleCall {
  ProductView logits;  // A row for each draw.
  // Device memory. If not null, the product's group i holds tokens 128 * groups[i] and on, and its `output_scales` are
  // still indexed by token.
  const int32_t* groups = nullptr;
  int group_count = 0;           // Of the product.
  std::byte* scratch = nullptr;  // sampling_scratch_bytes, holding anything.
};

// Owns the pinned host memory through which draws reach the device and picks come back.
class Sampler {
 public:
  explicit Sampler(const WorkspaceShape& shape);
  ~Sampler();

  // The picks are there once the queue is empty.
  std::span<const Pick> sample(const Queue& queue, const SampleCall& call, std::span<const Draw> draws);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pergola::cuda
