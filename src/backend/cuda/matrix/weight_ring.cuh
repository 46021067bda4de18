#pragma once

#include "backend/cuda/matrix/narrow_job.cuh"
#include "backend/cuda/matrix/warp_group.cuh"

namespace pergola::cuda {

// Hides where a value came from. The main loop is bound by its instruction count, and the compiler would otherwise
// save a register by computing the value afresh in every round.
__device__ __forceinline__ uint32_t held(uint32_t value) { return __shfl_sync(whole_warp, value, lane_index()); }

// A warp's share of a job. All of it is the same in every lane.
struct WarpRange {
  const std::byte* weights;
  int member;  // Of its team.
  int strip, unit, count;
  int part;  // Of the first strip's sums.
  int first_row, last_row;
};

// A warp's queue of units on their way into shared memory. From Hopper on they come by bulk copies, which leave the L1
// cache alone: it answers in order, so behind a warp's own copies even a hit takes as long as a trip to memory.
template <int unit_bytes>
class WeightRing {
 public:
  // `barriers` has room for one barrier a stage.
  __device__ __forceinline__ WeightRing(const NarrowJob& job, const WarpRange& range, std::byte* ring,
                                        uint64_t* barriers)
      : job_(job), range_(range), ring_(held(shared_address(ring))), barriers_(held(shared_address(barriers))) {
#if __CUDA_ARCH__ >= 900
    if (elect_lane()) {
#pragma unroll
      for (int stage = 0; stage < max_ring_stages; ++stage) initialize_barrier(barriers_ + 8 * stage, 1);
    }
    fence_shared_writes();
#endif
    seek();
    fill(job_.early_stages);
  }

  // Brings the number of stages in use up to `count`. All of them must be, before the first `front`.
  __device__ __forceinline__ void fill(int count) {
#pragma unroll 1
    for (; filled_ < count; ++filled_) refill();
  }

  // Waits for the copies that this thread committed before the ring was made.
  __device__ __forceinline__ static void await_earlier_copies() {
#if __CUDA_ARCH__ >= 900
    await_copies<0>();
#else
    await_copies<ring_stages(unit_bytes)>();
#endif
  }

  // The oldest unit, once it is there.
  __device__ __forceinline__ const std::byte* front() const {
#if __CUDA_ARCH__ >= 900
    await_barrier(barriers_ + 8 * stage_, phase_);
#else
    await_copies<ring_stages(unit_bytes) - 1>();
    __syncwarp();
#endif
    return static_cast<const std::byte*>(__cvta_shared_to_generic(ring_ + stage_ * unit_bytes));
  }

  // Replaces the oldest unit with the next of the range.
  __device__ __forceinline__ void refill() {
    __syncwarp();
    const uint32_t destination = ring_ + stage_ * unit_bytes;
#if __CUDA_ARCH__ >= 900
    if (left_ > 0 && elect_lane()) {
      expect_bytes(barriers_ + 8 * stage_, unit_bytes);
      copy_bulk_once(destination, source_, unit_bytes, barriers_ + 8 * stage_);
    }
#else
#pragma unroll
    for (int i = 0; i < unit_bytes; i += 512) {
      const int byte = i + 16 * lane_index();
      if (left_ > 0 && (i + 512 <= unit_bytes || byte < unit_bytes)) copy_async(destination + byte, source_ + byte);
    }
    commit_copies();
#endif
    source_ += stride_;
    if (++stage_ == job_.stage_count) stage_ = 0, phase_ ^= 1;
    if (--left_ == 0) seek();
  }

 private:
  // Moves to the range's next strip.
  __device__ __forceinline__ void seek() {
    // A warp past the last tile repeats that one, and stores nothing.
    unsigned tile = min((range_.strip << job_.team_shift) + range_.member, job_.tile_count - 1);
    if (job_.groups != nullptr) tile = __shfl_sync(whole_warp, __ldg(job_.groups + tile / 4), 0) * 4 + tile % 4;
    source_ = range_.weights + size_t{unit_index(tile, range_.unit, job_.stored_tiles, job_.unit_count)} * unit_bytes;
    stride_ = band_width(tile / band_tiles, job_.stored_tiles) * unit_bytes;
    left_ = min(range_.count, job_.unit_count - range_.unit);
    range_.count -= left_;
    range_.unit = 0;
    ++range_.strip;
  }

  const NarrowJob& job_;
  WarpRange range_;  // What is still to be sought.
  const std::byte* source_;
  uint32_t ring_, barriers_, stride_;
  int filled_ = 0;
  uint32_t stage_ = 0;
  uint32_t phase_ = 1;  // Filling the ring turns it once.
  int left_;            // Of the current strip.
};

}  // namespace pergola::cuda
