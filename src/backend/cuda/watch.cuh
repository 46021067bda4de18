#pragma once

#include "backend/cuda/card.cuh"
#include "backend/cuda/experts/experts.cuh"
#include "backend/watcher.h"

namespace pergola::cuda {

// Gives a Watcher, if there is one, the activations that the kernels hold in forms of their own. Steps must be wide.
// Each call waits for the queue. Its memory lies outside the reserve.
class Watch {
 public:
  Watch(const Card& card, HostCopier& copier, const Watcher& watcher)
      : card_(card), copier_(copier), watcher_(watcher) {}

  // What a mixer wrote in OperandForm::plain.
  void show_mixed(const OperandView& plain, int row_count);
  void show_activated(const ProductView& gate, const ProductView& up, int row_count);
  void show_experts(const Mixture& gates, const Mixture& ups, int expert_count, int row_count);

 private:
  float* take(size_t float_count);
  void show(int expert, const float* rows, size_t stride, int row_count) const;

  const Card& card_;
  HostCopier& copier_;
  const Watcher& watcher_;
  Owned<void*, cudaFree> memory_;
  size_t float_count_ = 0;
};

}  // namespace pergola::cuda
