#pragma once

#include "backend/cuda/expert_cache/cache.cuh"
#include "backend/cuda/rows.cuh"

// A mixture of experts, routed on the device. All the chosen experts and the shared one take one launch per projection.
namespace pergola::cuda {

struct CudaExperts : Experts {
  const Projection& router() const override { return routing; }

  CudaProjection routing;  // The router, then the shared expert's gate.
  // The routed experts' stack, then the shared expert.
  std::array<DeviceMatrix, 2> gates, ups, downs;
  std::unique_ptr<CachedExperts> cached;  // If set, the routed experts' weights must be admitted first.
};

// The experts' outputs, not yet added up.
struct Mixture {
  int chosen = 0;
  const int32_t* experts = nullptr;  // [row][choice]
  const int32_t* places = nullptr;   // [row][choice]: the row of `routed`. Null if that is the index itself.
  const float* weights = nullptr;    // [row][choice, then the shared expert]
  ProductView routed, shared;
};

struct Router {
  ProductView logits, shared_gate;
};

struct ExpertsCall {
  const Workspace& workspace;
  const Projector& projector;
  ExpertConfig config;
  const CudaExperts& experts;
  int row_count;
  Router router;
  Norm norm;  // The experts' input.
};

// Is called once the products of gate and up are queued, which are overwritten afterwards.
using ExpertHook = std::function<void(const Mixture& gates, const Mixture& ups)>;

// For narrow steps, and for wide ones.
Mixture run_experts(const Queue& queue, const ExpertsCall& call);
Mixture run_sorted_experts(const Queue& queue, const ExpertsCall& call, const ExpertHook& hook);

// prepare_norm, with a mixture to add.
void prepare_norm(const Queue& queue, int row_count, const Mixture& mixture, const Norm& norm,
                  const Operands& operands);
void prepare_sorted_norm(const Queue& queue, int row_count, const Mixture& mixture, const Norm& norm,
                         const Operands& operands);

}  // namespace pergola::cuda
