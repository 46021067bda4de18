#pragma once

#include "backend/cuda/operand.cuh"
#include "backend/cuda/product.cuh"
#include "backend/cuda/queue.cuh"
#include "backend/cuda/vision/layout.h"

// The tower's kernels between its wide products. Each serves the selected patches.
namespace pergola::cuda {

struct PatchRange {
  PatchGrid grid;
  int first = 0;
  int count = 0;
  int width = 0;              // The tower's.
  float* residual = nullptr;  // Of the whole picture.
};

struct BiasedProduct {
  ProductView product;
  const float* bias = nullptr;  // Padded with zeros to whole groups.
};

struct TowerOperands {
  OperandView views[3];
  int count = 0;
};

struct TowerHeads {
  __half* queries = nullptr;  // [patch][width]. Attention leaves its result in their place.
  __half* keys = nullptr;     // Both [head][padded patch][tower_head_pitch].
  __half* values = nullptr;
  int padded_patches = 0;
  int head_count = 0;
  int head_size = 0;
};

void embed_patches(const Queue& queue, const PatchRange& range, const uint8_t* pixels, const float* positions,
                   const OperandView& operand);

struct LayerNorm {
  const float* weight = nullptr;
  const float* bias = nullptr;
  float epsilon = 0;
  int row_patches = 1;  // So many lie side by side in a row of the operands.
};

void normalize_patches(const Queue& queue, const PatchRange& range, const LayerNorm& norm,
                       const TowerOperands& operands);

void store_heads(const Queue& queue, const PatchRange& range, const BiasedProduct (&products)[3],
                 const TowerHeads& heads);
void attend_patches(const Queue& queue, const PatchRange& range, const TowerHeads& heads);
// operand = what attend_patches left.
void gather_heads(const Queue& queue, const PatchRange& range, const TowerHeads& heads, const OperandView& operand);

void activate_rows(const Queue& queue, int row_count, const BiasedProduct& product, bool exact,
                   const OperandView& operand);

// Writes the product to [row][output], or adds it to what is there.
void store_rows(const Queue& queue, int row_count, const BiasedProduct& product, bool adds, float* rows);

}  // namespace pergola::cuda
