#pragma once

#include <array>
#include <span>

#include "backend/cuda/expert_cache/layout.h"
#include "backend/cuda/matrix/loader.cuh"

// Routed experts that live in pinned host memory, of which the card keeps those that it used last. Kernels choose what
// to evict and fetch what is missing, so a step stays one graph. Every product is the card's, from the same bytes as
// without a cache, so neither company nor history changes a bit.
namespace pergola::cuda {

// Device memory, shared by all layers.
struct CacheView {
  std::byte* weights = nullptr;
  size_t slot_bytes = 0;
  int slot_count = 0;
  CacheHeader* header = nullptr;
  CacheSlot* slots = nullptr;
  int32_t* chosen_slots = nullptr;
};

CacheView allocate_expert_cache(Card& card, const WorkspaceShape& shape);

// One layer's routed experts.
class CachedExperts {
 public:
  // Loads them through the cache's memory, so it must come before any step.
  CachedExperts(Card& card, MatrixLoader& loader, const CacheView& cache, const ExpertMatrices& matrices);

  // The gates, ups and downs, as stacks whose weights are indexed by slot, and whose scales by expert.
  const std::array<DeviceMatrix, 3>& stacks() const { return stacks_; }

  // Brings a narrow step's `experts` (device memory) to the card, and returns their slots.
  const int32_t* admit(const Queue& queue, const int32_t* experts, int count) const;
  // The same for a prefill, replacing every `stride`th number in place. A prefill passes over nearly all experts, so it
  // counts as no use, and takes back the same few slots in each layer.
  void admit_in_passing(const Queue& queue, int32_t* experts, int count, int stride) const;

  struct Request {
    const int32_t* experts;
    int32_t* slots;
    int count, stride;
    bool is_use;
  };

 private:
  void serve(const Queue& queue, const Request& request) const;

  CacheView cache_;
  size_t expert_bytes_;
  Pinned<std::byte> home_;  // [expert][gate, up, down]
  int32_t* table_;          // Device memory: each expert's slot plus one, or 0.
  std::array<DeviceMatrix, 3> stacks_;
};

}  // namespace pergola::cuda
