#pragma once

#include <cstddef>

#include "backend/cpu/rows.h"

namespace pergola::cpu {

// One head's attention for some queries.
struct PatchAttention {
  Rows queries;  // Scaled already.
  int query_count = 0;
  const float* keys = nullptr;  // Both [patch][head_size].
  const float* values = nullptr;
  int patch_count = 0;
  int head_size = 0;
  Rows results;
};

// A multiple of what any instruction set takes at a time.
inline constexpr int attention_task_queries = 64;

void attend_patches(const PatchAttention& task);

// Counts are multiples of row_multiple.
void layer_norm(const float* values, const float* weight, const float* bias, int count, float epsilon, float* result);
void tanh_gelu(const float* values, int count, float* result);

}  // namespace pergola::cpu
