#pragma once

#include "backend/cuda/matrix/formats.cuh"
#include "backend/cuda/matrix/fused.cuh"
#include "backend/cuda/matrix/warp_group.cuh"

namespace pergola::cuda::fused {

inline constexpr int warp_count = fused_tile / tile_outputs;
inline constexpr int thread_count = 32 * warp_count;
inline constexpr int stage_count = 3;
inline constexpr int stage_bytes = fused_tile * line_bytes;
inline constexpr int max_unit_buffers = 3;

struct FusedJob {
  const std::byte* weights;
  const std::byte* grid;
  const std::byte* rows;
  const ExpertBatch* batches;
  __half* sums;
  size_t expert_bytes;
  CodebookHash hash;
  int format, grid_bytes, unit_bytes, unit_groups, unit_count, tile_count;
  int unit_buffers;  // For each warp. Without bulk copies, enough for two lines.
  int row_count, row_capacity, stride, batch_count;
  int end_block;  // The job's blocks end here.
  float scale;
};

// Brings a block's lines of rows, and each of its warps' units, to shared memory: [lines][grid][units]. Hopper takes
// bulk copies, since its matrix instructions could see others only through a fence that waits for all of them.
class Feed {
 public:
  // Takes the units from `first` to `end`, which have `unit_lines` lines each. Calls await_inputs.
  __device__ __forceinline__ Feed(const FusedJob& job, const ExpertBatch& batch, int strip, int first, int end,
                                  int unit_lines, std::byte* shared)
      : job_(job),
        lines_(shared_address(shared)),
        units_(shared + stage_count * stage_bytes + job.grid_bytes +
               uniform_warp_index() * job.unit_buffers * job.unit_bytes),
        rows_(job.rows + (static_cast<size_t>(first) * unit_lines * job.row_capacity + batch.first_row) * line_bytes),
        line_size_(batch.row_count * line_bytes),
        lines_left_((end - first) * unit_lines),
        units_left_(end - first) {
    const int tile = strip * warp_count + uniform_warp_index();
    has_tile_ = tile < job.tile_count;
    if (!has_tile_) units_left_ = 0;
    weights_ = job.weights + batch.expert * job.expert_bytes +
               size_t{unit_index(tile, first, job.tile_count, job.unit_count)} * job.unit_bytes;
    unit_step_ = band_width(tile / band_tiles, job.tile_count) * job.unit_bytes;
    copy_range(lines_ + stage_count * stage_bytes, job.grid, job.grid_bytes, threadIdx.x, thread_count);
#if __CUDA_ARCH__ >= 900
    constexpr int barrier_count = stage_count + warp_count * max_unit_buffers;
    __shared__ uint64_t barriers[barrier_count];
    line_barriers_ = shared_address(barriers);
    unit_barriers_ = line_barriers_ + 8 * (stage_count + uniform_warp_index() * max_unit_buffers);
    if (threadIdx.x < barrier_count) {
      initialize_barrier(line_barriers_ + 8 * threadIdx.x, 1);
      fence_shared_writes();
    }
    commit_copies();
    __syncthreads();
#endif
    for (int i = 0; i < job.unit_buffers; ++i) replace_unit();
    await_inputs();
    for (int stage = 0; stage < stage_count - 1; ++stage) fetch_line(stage), end_line();
#if __CUDA_ARCH__ >= 900
    await_copies<0>();
#endif
  }

  // Waits for the next line, and starts to replace the last. `end_line` must follow, after any `replace_unit`.
  __device__ __forceinline__ uint32_t next_line() {
#if __CUDA_ARCH__ < 900
    await_copies<stage_count - 2>();
#endif
    __syncthreads();
    fetch_line(stage_);
    if (++stage_ == stage_count) stage_ = 0, line_phase_ ^= 1;
#if __CUDA_ARCH__ >= 900
    await_barrier(line_barriers_ + 8 * stage_, line_phase_);
#endif
    return lines_ + stage_ * stage_bytes;
  }

  __device__ __forceinline__ static void end_line() {
#if __CUDA_ARCH__ < 900
    commit_copies();
#endif
  }

  __device__ __forceinline__ bool has_tile() const { return has_tile_; }

  // The oldest unit. Without bulk copies, its first line must have been waited for.
  __device__ __forceinline__ const std::byte* unit() const {
#if __CUDA_ARCH__ >= 900
    await_barrier(unit_barriers_ + 8 * buffer_, unit_phase_);
#endif
    return units_ + buffer_ * job_.unit_bytes;
  }

  __device__ __forceinline__ void replace_unit() {
    __syncwarp();
    const uint32_t destination = shared_address(units_) + buffer_ * job_.unit_bytes;
#if __CUDA_ARCH__ >= 900
    if (units_left_ > 0 && elect_lane()) {
      expect_bytes(unit_barriers_ + 8 * buffer_, job_.unit_bytes);
      copy_bulk(destination, weights_, job_.unit_bytes, unit_barriers_ + 8 * buffer_);
    }
#else
    if (units_left_ > 0) copy_range(destination, weights_, job_.unit_bytes, lane_index(), 32);
#endif
    --units_left_;
    weights_ += unit_step_;
    if (++buffer_ == job_.unit_buffers) buffer_ = 0, unit_phase_ ^= 1;
  }

 private:
  __device__ __forceinline__ void fetch_line(int stage) {
    const uint32_t destination = lines_ + stage * stage_bytes;
#if __CUDA_ARCH__ >= 900
    if (lines_left_ > 0 && leads_ && elect_lane()) {
      expect_bytes(line_barriers_ + 8 * stage, line_size_);
      copy_bulk(destination, rows_, line_size_, line_barriers_ + 8 * stage);
    }
#else
#pragma unroll
    for (int byte = 16 * threadIdx.x, i = 0; i < stage_bytes / (16 * thread_count); ++i, byte += 16 * thread_count) {
      if (lines_left_ > 0 && byte < line_size_) copy_async(destination + byte, rows_ + byte);
    }
#endif
    --lines_left_;
    rows_ += job_.row_capacity * line_bytes;
  }

  const FusedJob& job_;
  uint32_t lines_;
  std::byte* units_;
  const std::byte* rows_;
  const std::byte* weights_;
  int line_size_, lines_left_, units_left_;
  uint32_t unit_step_;
  bool has_tile_;
  bool leads_ = uniform_warp_index() == 0;
  uint32_t line_barriers_ = 0, unit_barriers_ = 0;
  int stage_ = stage_count - 1, buffer_ = 0;
  uint32_t line_phase_ = 1, unit_phase_ = 1;  // Each turns once before its first wait.
};

}  // namespace pergola::cuda::fused
