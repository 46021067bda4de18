#pragma once

#include "backend/cuda/matrix/packing.h"
#include "backend/footprint.h"

namespace pergola::cuda {

inline constexpr int max_cached_experts = 512;  // In a layer.

struct CacheMiss {
  int32_t expert, slot;
};

// What one launch leaves for the next.
struct CacheHeader {
  uint64_t clock;
  int32_t miss_count;
  CacheMiss misses[max_cached_experts];
};

struct CacheSlot {
  uint64_t last_use;  // 0 while it is empty.
  int32_t* entry;     // In the table of the layer whose expert it holds.
};

// The offsets in the cache's one allocation, which starts with the weights.
struct CacheLayout {
  explicit CacheLayout(const WorkspaceShape& shape);

  size_t header = 0;
  size_t slots = 0;
  size_t chosen_slots = 0;  // For each choice of a narrow step.
  size_t bytes = 0;
};

// A stack's scales stay on the card.
size_t scale_bytes(const PackedShape& shape, size_t count);

CachingCost caching_cost(const ExpertMatrices& experts);

}  // namespace pergola::cuda
