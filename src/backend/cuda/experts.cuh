#pragma once

#include "backend/cuda/rows.cuh"

// A mixture of experts, routed on the device. All the chosen experts and the shared one take one launch per projection.
namespace pergola::cuda {

struct CudaExperts : Experts {
  const Projection& router() const override { return routing; }

  CudaProjection routing;  // The router, then the shared expert's gate.
  // The routed experts' stack, then the shared expert.
  std::array<DeviceMatrix, 2> gates, ups, downs;
};

// The experts' outputs, not yet added up.
struct Mixture {
  int chosen = 0;
  const int32_t* experts = nullptr;  // [row][choice]
  const int32_t* places = nullptr;   // [row][choice]: the row of `routed`. Null if that is the index itself.
  const float* weights = nullptr;    // [row][choice, then the shared expert]
  ProductView routed, shared;
};

// `routing` are the router's products, and `norm` is the experts' input.
Mixture run_experts(const Queue& queue, const Workspace& workspace, const ExpertConfig& config,
                    const CudaExperts& experts, int row_count, const Products& routing, const Norm& norm);

// prepare_norm, with a mixture to add.
void prepare_norm(const Queue& queue, int row_count, const Mixture& mixture, const Norm& norm,
                  const Operands& operands);

}  // namespace pergola::cuda
