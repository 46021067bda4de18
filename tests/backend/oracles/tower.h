#pragma once

#include <memory>

#include "model/tower.h"

namespace pergola::testing {

// Smooth shapes under noise, so that neighbouring patches are alike but none are equal.
std::shared_ptr<const Image> patterned_image(int rows, int columns, uint64_t seed);

// A tower on a back end that has just the memory for it.
class TowerRig {
 public:
  TowerRig(DeviceKind kind, const TowerWeights& weights, int max_tokens, size_t spare_bytes = 0);

  Backend& backend() { return *backend_; }
  Tower& tower() { return tower_; }
  std::vector<float> encode(std::shared_ptr<const Image> image);
  // Overwrites all the memory that steps may, where the tower has borrowed it.
  void disturb();

 private:
  DeviceKind kind_;
  size_t loan_bytes_;
  std::unique_ptr<Backend> backend_;
  Tower tower_;
};

}  // namespace pergola::testing
