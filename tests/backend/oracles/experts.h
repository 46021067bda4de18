#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/oracles/values.h"

namespace pergola::testing {

struct ExpertFormats {
  WeightFormat routed_in, routed_out, shared;
};

class RandomExperts {
 public:
  RandomExperts(const ModelConfig& config, ExpertFormats formats, uint64_t seed);

  const ExpertMatrices& matrices() const { return matrices_; }

  // Random rows whose routing no rounding could change, when they are normed with `weight`.
  std::vector<float> decisive_rows(int count, std::span<const float> weight, uint64_t seed) const;
  std::vector<double> mixture(std::span<const double> rows) const;

 private:
  ModelConfig config_;
  std::vector<OwnedMatrix> owned_;
  ExpertMatrices matrices_;
};

}  // namespace pergola::testing
