#pragma once

#include "backend/cuda/matrix/packing.h"
#include "backend/tower_device.h"

// How the tower uses the memory that it borrows: the residual, then two slots that take turns to hold a part's weights,
// then the heads, and last all that serves a chunk of patches. The merger's weights take the place of slots and heads.
namespace pergola::cuda {

inline constexpr int tower_key_chunk = 64;
// Of a key or a value, in halves. Nine 16-byte pieces put any eight rows in different banks of shared memory.
inline constexpr int tower_head_pitch = 72;

// A part's weights, as they wait in host memory: each matrix with its lookup grid and its bias, then the vectors.
size_t part_bytes(const TowerPart& part);
size_t expanded_bytes(const Matrix& matrix);

struct TowerLayout {
  TowerLayout(const TowerWeights& tower, int patch_count);

  size_t slot(int index) const { return residual_bytes + index * slot_bytes; }
  size_t heads(int index) const { return slot(2) + index * side_bytes; }  // Queries, keys, values.
  size_t expanded(const TowerPart& part) const;
  size_t chunk(const TowerPart& part) const;

  int padded_patches;
  size_t residual_bytes;
  size_t slot_bytes = 0;
  size_t side_bytes;
};

// A chunk has its operands, and then its products. These are for each row, of a whole number of wide tiles.
size_t operand_row_bytes(const TowerPart& part);
size_t product_row_bytes(const TowerPart& part);

size_t tower_bytes(const TowerWeights& tower, int max_tokens);

}  // namespace pergola::cuda
