#pragma once

#include "backend/cuda/matrix/narrow.cuh"

namespace pergola::cuda {

inline constexpr int narrow_warps = 8;

// The units in a warp's ring without bulk copies: what fits 99 KB a block.
constexpr int ring_stages(int unit_bytes) { return unit_bytes > 6000 ? 1 : unit_bytes > 3200 ? 2 : 3; }

inline constexpr int max_ring_stages = 4;
inline constexpr int ring_barrier_bytes = narrow_warps * max_ring_stages * 8;

// Team i takes the units from i * work / team_count on.
constexpr unsigned team_of_unit(unsigned unit, unsigned work, unsigned team_count) {
  return ((unit + 1) * team_count - 1) / work;
}

struct NarrowJob {
  const std::byte* weights;
  const std::byte* grid;
  const std::byte* operand;
  const float2* group_scales;
  const int32_t* experts;
  const int32_t* groups;
  float* sums;
  size_t expert_bytes;
  CodebookHash hash;
  int format, grid_bytes, unit_count, tile_count, stored_tiles;
  int stage_count, early_stages;  // Of a ring, and how many of them are fetched before await_inputs.
  int team_shift;                 // A team has 2^team_shift warps, and a strip as many tiles.
  int strip_count, team_count, batch_blocks, batch_rows;
  int end_block;  // The job's blocks end here.
  int row_count, row_capacity, stride, part_count, part_stride;
  bool experts_settled;
};

struct NarrowLaunch {
  NarrowJob jobs[max_siblings];
  bool releases_late;  // It lets the next kernel start only once its own inputs are there.
};

// For batches of up to 8 and 16 rows. Each has a source file of its own, for they are slow to compile.
void launch_narrow_8(const Queue& queue, const Grid& grid, const NarrowLaunch& jobs);
void launch_narrow_16(const Queue& queue, const Grid& grid, const NarrowLaunch& jobs);

}  // namespace pergola::cuda
