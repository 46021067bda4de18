#pragma once

#include <span>
#include <vector>

#include "model/weights.h"

namespace pergola {

// Eight bits a weight, or more.
bool has_many_bits(const Matrix& matrix);

// Passes matrices on to another store, rounding to 4 bits those that have many. It is for the MTP layer, which is read
// several times in a round, and whose errors cost only a draft now and then.
class LowBitStore final : public WeightStore {
 public:
  explicit LowBitStore(WeightStore& store) : store_(store) {}

  const Projection* add(std::span<const Matrix> matrices) override;
  const Experts* add(const ExpertMatrices& matrices) override;
  const float* add(std::span<const float> values) override { return store_.add(values); }
  bool reads_bytes() const override { return store_.reads_bytes(); }

 private:
  void round(std::span<Matrix> matrices);

  WeightStore& store_;
  std::vector<std::vector<std::byte>> bytes_;
};

}  // namespace pergola
