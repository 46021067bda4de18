#pragma once

#include <array>

#include "backend/backend.h"
#include "backend/cpu/rows.h"

namespace pergola::cpu {

// A state's value dimensions never mix, so it is kept and worked on in slices that fit the first-level cache.
inline constexpr int slice_width = 32;
using StateSlice = std::array<float, size_t{delta_head_size} * slice_width>;

// One thread's copies of a slice along the branches of a tree.
struct alignas(64) DeltaScratch {
  std::array<StateSlice, max_tree_rows> slices;
};

// In a step of kind settle the rows are not used.
struct DeltaCall {
  const Step& step;
  const DeltaLayer& layer;
  float epsilon;
  Rows mixed, gates, decays, strengths;  // The products qkv, z, a and b.
  Rows outputs;
};

// All that a step does for one value head of one sequence.
void recur_head(const DeltaCall& call, const Run& run, int head, DeltaScratch& scratch);

}  // namespace pergola::cpu
