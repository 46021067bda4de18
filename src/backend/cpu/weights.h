#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/matrix/kernels.h"
#include "core/thread_pool.h"

namespace pergola::cpu {

// Each takes `memory` of its footprint's size.

struct PackedProjection : Projection {
  PackedProjection(std::span<const Matrix> sources, std::byte* memory, ThreadPool& pool);

  std::vector<PackedMatrix> matrices;
  // Where each matrix's outputs start in a row of products, and then where they all end.
  std::vector<size_t> columns;
};

struct PackedExperts : Experts {
  PackedExperts(const ExpertMatrices& sources, std::byte* memory, ThreadPool& pool);
  const Projection& router() const override { return routing; }

  PackedProjection routing;  // The router, then the shared expert's gate.
  std::vector<PackedMatrix> gates, ups, downs;
};

}  // namespace pergola::cpu
