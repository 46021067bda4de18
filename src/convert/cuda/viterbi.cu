// The Viterbi search, a block to each tile. The block's registers hold the whole codebook in half precision, so that
// two of the 65,536 trials of a position take a subtraction, a multiply-add and a minimum. As on the CPU, every
// position's costs are kept in place of back-pointers, and the trace repeats the few trials that it needs.
#include <algorithm>

#include "convert/cuda/kernels.cuh"
#include "convert/trellis_search.h"
#include "formats/trellis.h"

namespace pergola::convert::cuda {
namespace {

using pergola::cuda::as_halves;
using pergola::cuda::as_word;

constexpr int ring_length = trellis_tile_weights;
constexpr int thread_count = 512;
constexpr int warp_count = thread_count / 32;

// A thread has a run of 8 windows for each value of their top four bits.
constexpr int run_count = 16;
constexpr int run_distance = window_count / run_count;
struct __align__(16) Run {
  __half2 pairs[4];
};

constexpr int state_count(int half_bits, int position) { return window_count >> new_bits(half_bits, position); }

// A trace waits for memory at every position, so a block searches several tiles and then traces them side by side.
constexpr int most_batch_tiles(int half_bits) { return std::clamp(16384 / state_count(half_bits, 0), 1, 6); }

// The costs before even positions, then before odd ones. At 1 bit both do not fit, and they take turns.
constexpr int odd_costs_offset(int half_bits) { return half_bits == 2 ? 0 : state_count(half_bits, 0); }
constexpr int cost_count(int half_bits) { return odd_costs_offset(half_bits) + state_count(half_bits, 1); }

struct SearchJob {
  View band;
  const __half* codebook;
  std::byte* tiles;
  __half* histories;  // [block][tile of its batch][position, and the end][state]
  int batch_tiles;
};

// Costs are never negative, so their bits order as integers do.
__device__ __forceinline__ __half2 least_of(__half2 first, __half2 second, __half2 third) {
#if __CUDA_ARCH__ == 900
  return as_halves(__vimin3_u16x2(as_word(first), as_word(second), as_word(third)));
#else
  return __hmin2(__hmin2(first, second), third);
#endif
}

template <int half_bits>
class Search {
 public:
  static constexpr int batch_limit = most_batch_tiles(half_bits);
  static constexpr int history_step = state_count(half_bits, 0);
  // Finer rates make smaller errors, whose squares would otherwise round to nothing.
  static constexpr float units = 1 << half_bits / 4;

  struct Shared {
    __half2 targets[batch_limit][ring_length];  // Each twice.
    uint16_t windows[batch_limit][ring_length];
    uint32_t ends[batch_limit];  // The state in which a trace starts, below its cost.
    uint32_t least[warp_count];
  };

  __device__ __forceinline__ Search(const SearchJob& job, Shared& shared, __half* costs)
      : job_(job), shared_(shared), costs_(costs) {
#pragma unroll
    for (int run = 0; run < run_count; ++run) {
      values_[run] = *reinterpret_cast<const Run*>(job.codebook + run * run_distance + first_window());
#pragma unroll
      for (__half2& pair : values_[run].pairs) pair *= __float2half2_rn(units);
    }
  }

  // The tiles first, first + gridDim.x and so on.
  __device__ __forceinline__ void encode(int first, int count) {
    const auto place = [&](int index) -> float& {
      const int position = index % ring_length;
      const int tile = first + index / ring_length * gridDim.x;
      return job_.band.at(trellis_input(position), tile * trellis_tile_side + trellis_output(position));
    };
    for (int index = threadIdx.x; index < count * ring_length; index += thread_count) {
      shared_.targets[index / ring_length][index % ring_length] =
          __float2half2_rn(fminf(fmaxf(place(index), -4), 4) * units);
    }
    if (threadIdx.x < count) shared_.ends[threadIdx.x] = UINT32_MAX;
    __syncthreads();

    constexpr int reach = seam_reach(half_bits);
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      const bool at_seam = pass == 0;
      const int end = at_seam ? reach : ring_length;
#pragma unroll 1
      for (int tile = 0; tile < count; ++tile) search(tile, at_seam ? -reach : 0, end);
      if (warp_index() < count) trace(warp_index(), end);
      __syncthreads();
    }

    for (int index = threadIdx.x; index < count * ring_length; index += thread_count) {
      const uint16_t* windows = shared_.windows[index / ring_length];
      const int position = index % ring_length;
      place(index) = job_.codebook[windows[position]];
      if (position >= trellis_tile_bytes(half_bits) / 2) continue;
      // Bits run from the top of each 32-bit word. These 16 end within the new bits of position `last`.
      const int last = divide_up(32 * (position + 1), half_bits) - 1;
      const int spare = (last + 1) * half_bits / 2 - 16 * (position + 1);
      std::byte* bytes = job_.tiles + (first + index / ring_length * gridDim.x) * trellis_tile_bytes(half_bits);
      reinterpret_cast<uint16_t*>(bytes)[position ^ 1] =
          (windows[last - 1] << new_bits(half_bits, last) | windows[last]) >> spare;
    }
  }

 private:
  // Beyond 4 bits, so many neighbouring lanes have windows that lead to the same states.
  static constexpr int sharing_lanes = 1 << std::max(half_bits / 2 - 4, 0);

  __device__ static int first_state() { return threadIdx.x / sharing_lanes * 8; }
  __device__ static int first_window() {
    return threadIdx.x % sharing_lanes * (run_distance / sharing_lanes) + first_state();
  }

  __device__ __forceinline__ __half* history(int tile) const {
    return job_.histories +
           static_cast<size_t>(blockIdx.x * job_.batch_tiles + tile) * (ring_length + 1) * history_step;
  }

  // From any state if `first` lies before the seam, and else from the one that the last trace ended in.
  __device__ __forceinline__ void search(int tile, int first, int end) {
    __half* kept = history(tile);
    const int anchor = shared_.ends[tile];
    for (int state = threadIdx.x; state < history_step; state += thread_count) {
      const __half cost = __ushort_as_half(first < 0 || state == anchor ? 0 : 0x7C00);
      costs_[state] = cost;
      if (first == 0) kept[state] = cost;
    }
    __syncthreads();
#pragma unroll 1
    for (int position = first; position < end; position += 2) {
      const __half2* targets = &shared_.targets[tile][position & (ring_length - 1)];
      const __half2 even = targets[0];
      const __half2 odd = targets[1];
      advance<0>(even, kept + (position + 1) * history_step, position >= 0);
      advance<1>(odd, kept + (position + 2) * history_step, position >= -2);
    }
    if (first == 0) return;
    uint32_t best = UINT32_MAX;
    for (int state = threadIdx.x; state < history_step; state += thread_count) {
      best = min(best, __half_as_ushort(costs_[state]) << 16 | state);
    }
    best = __reduce_min_sync(whole_warp, best);
    if (lane_index() == 0) atomicMin(&shared_.ends[tile], best);
    __syncthreads();
  }

  // The costs of the paths through one run of windows.
  template <int entering>
  __device__ __forceinline__ Run try_run(int run, __half2 target, const __half* before) const {
    constexpr int source_count = entering < 3 ? 8 >> entering : 1;
    struct __align__(2 * source_count) Sources {
      __half costs[source_count];
    };
    const Sources sources = *reinterpret_cast<const Sources*>(before + (run * run_distance >> entering));
    Run result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const __half2 error = values_[run].pairs[i] - target;
      result.pairs[i] = __hfma2(error, error, __half2half2(sources.costs[2 * i >> entering]));
    }
    return result;
  }

  // One position: gives each state the cost of its cheapest window.
  template <int parity>
  __device__ __forceinline__ void advance(__half2 target, __half* kept, bool keeps) {
    constexpr int entering = new_bits(half_bits, parity);
    constexpr int leaving = new_bits(half_bits, parity + 1);
    constexpr int result_count = leaving < 4 ? run_count >> leaving : 1;
    const __half* before = costs_ + parity * odd_costs_offset(half_bits) + (first_window() >> entering);
    __half* after = costs_ + (1 - parity) * odd_costs_offset(half_bits);

    // Odd positions take off the least cost before them, which keeps the precision for the differences.
    __half2 floor = {};
    if constexpr (parity == 1) {
      floor = __low2half2(as_halves(__reduce_min_sync(whole_warp, shared_.least[lane_index() % warp_count])));
    }
    Run results[result_count];
#pragma unroll
    for (int run = 0; run < run_count / 2; ++run) {
      const Run first = try_run<entering>(run, target, before);
      const Run second = try_run<entering>(run + run_count / 2, target, before);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        __half2& best = results[run % result_count].pairs[i];
        best = run < result_count ? __hmin2(first.pairs[i], second.pairs[i])
                                  : least_of(best, first.pairs[i], second.pairs[i]);
      }
    }
    if constexpr (odd_costs_offset(half_bits) == 0) __syncthreads();

    __half2 least = results[0].pairs[0];
#pragma unroll
    for (int index = 0; index < result_count; ++index) {
      Run& result = results[index];
#pragma unroll
      for (__half2& pair : result.pairs) {
#pragma unroll
        for (int distance = 1; distance < sharing_lanes; distance *= 2) {
          pair = __hmin2(pair, __shfl_xor_sync(whole_warp, pair, distance));
        }
        if constexpr (parity == 1) pair -= floor;
      }
      least = least_of(least_of(least, result.pairs[0], result.pairs[1]), result.pairs[2], result.pairs[3]);
      const int state = index * run_distance + first_state();
      const uint4 words = {as_word(result.pairs[0]), as_word(result.pairs[1]), as_word(result.pairs[2]),
                           as_word(result.pairs[3])};
      if (threadIdx.x % sharing_lanes == 0) {
        *reinterpret_cast<uint4*>(after + state) = words;
        if (keeps) __stcg(reinterpret_cast<uint4*>(kept + state), words);
      }
    }
    if constexpr (parity == 0) {
      const uint32_t bits = __reduce_min_sync(whole_warp, min(as_word(least) & 0xFFFF, as_word(least) >> 16));
      if (lane_index() == 0) shared_.least[warp_index()] = bits;
    }
    __syncthreads();
  }

  // With one warp, from `end` back to the seam.
  __device__ __forceinline__ void trace(int tile, int end) const {
    const __half* kept = history(tile);
    uint32_t state = shared_.ends[tile] & 0xFFFF;
#pragma unroll 2
    for (int position = end - 1; position >= 0; --position) {
      const int entering = new_bits(half_bits, position);
      const int leaving = new_bits(half_bits, position + 1);
      const float target = __low2float(shared_.targets[tile][position]);
      const auto window_of = [&](uint32_t choice) { return (choice << (16 - leaving) | state) & 0xFFFF; };
      uint32_t best = UINT32_MAX;
#pragma unroll
      for (int first = 0; first < 16 * sharing_lanes; first += 32) {
        const uint32_t choice = first + lane_index();
        const uint32_t window = window_of(choice);
        const float error = __half2float(__ldg(job_.codebook + window)) * units - target;
        const float cost = fmaf(error, error, __ldcg(kept + position * history_step + (window >> entering)));
        best = min(best, (__float_as_uint(cost) & ~0xFFU) | choice);
      }
      const uint32_t window = window_of(__reduce_min_sync(whole_warp, best) & 0xFF);
      if (lane_index() == 0) shared_.windows[tile][position] = window;
      state = window >> entering;
    }
    __syncwarp();
    if (lane_index() == 0) shared_.ends[tile] = state;
  }

  const SearchJob& job_;
  Shared& shared_;
  __half* costs_;
  Run values_[run_count];
};

template <int half_bits>
__global__ void __launch_bounds__(thread_count, 1) search_kernel(const __grid_constant__ SearchJob job) {
  extern __shared__ __align__(16) __half costs[];
  __shared__ typename Search<half_bits>::Shared shared;
  Search<half_bits> search(job, shared, costs);
  const int tile_count = job.band.columns / trellis_tile_side;
  for (int first = blockIdx.x; first < tile_count; first += job.batch_tiles * gridDim.x) {
    search.encode(first, min(job.batch_tiles, divide_up<int>(tile_count - first, gridDim.x)));
  }
}

template <int... rates>
auto kernel_for(int half_bits) {
  void (*kernel)(SearchJob) = nullptr;
  ((kernel = rates == half_bits ? search_kernel<rates> : kernel), ...);
  return kernel;
}

}  // namespace

size_t tile_history_bytes(int half_bits) { return sizeof(__half) * (ring_length + 1) * state_count(half_bits, 0); }

size_t useful_history_bytes(const Queue& queue, int half_bits, size_t tile_count) {
  const size_t blocks = std::min<size_t>(tile_count, queue.multiprocessor_count);
  const size_t batch_tiles = std::min<size_t>(divide_up(tile_count, blocks), most_batch_tiles(half_bits));
  return blocks * batch_tiles * tile_history_bytes(half_bits);
}

void encode(const Queue& queue, int half_bits, const __half* codebook, View band, std::byte* tiles,
            std::span<std::byte> scratch) {
  const int history_count = static_cast<int>(scratch.size() / tile_history_bytes(half_bits));
  const int blocks =
      std::min({static_cast<int>(band.columns / trellis_tile_side), queue.multiprocessor_count, history_count});
  launch(queue, kernel_for<2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16>(half_bits),
         {static_cast<unsigned>(blocks), thread_count, static_cast<int>(sizeof(__half)) * cost_count(half_bits)},
         SearchJob{band, codebook, tiles, reinterpret_cast<__half*>(scratch.data()),
                   std::min(history_count / blocks, most_batch_tiles(half_bits))});
}

}  // namespace pergola::convert::cuda
