#pragma once

#include "backend/cuda/sampling/job.cuh"

// Order statistics of one row of logits, found by a whole block without sorting. Sums are integers or in a fixed order,
// so results never depend on timing.
namespace pergola::cuda::sampling {

inline constexpr int bin_bits = 11;
inline constexpr int bin_count = 1 << bin_bits;
inline constexpr int subset_count = 128;
inline constexpr int max_candidates = 512;
static_assert(bin_count == 2 * pick_threads && subset_count * 8 == pick_threads);

struct Workbench {
  Key shortlist[max_shortlist];  // In falling order, then no_key.
  Key candidates[max_candidates];
  int candidate_count;
  uint32_t subset_peaks[subset_count];
  uint32_t top;
  uint32_t floor;
  uint64_t by_warp[32];
  // A bin's weight is in two words, because only 32-bit atomics are quick in shared memory.
  uint32_t weights[2][bin_count];
  uint32_t counts[bin_count];
  int chosen_bin;
  bool alone_in_bin;
  uint64_t weight_before;
};

template <typename Value>
__device__ __forceinline__ Value warp_prefix_sum(Value value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Value earlier = __shfl_up_sync(whole_warp, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// Gives lane i of every warp the value of warp i's last lane.
template <typename Value>
__device__ __forceinline__ Value across_warps(Workbench& bench, Value value) {
  Value* cells = reinterpret_cast<Value*>(bench.by_warp);
  __syncthreads();
  if (lane_index() == 31) cells[warp_index()] = value;
  __syncthreads();
  return cells[lane_index()];
}

// The logits that survey_kernel stored.
struct AdjustedLogits {
  static constexpr Statistic peaks = peak;
  static constexpr Statistic masses = group_mass;
  static constexpr int batch = 4;

  __device__ __forceinline__ static void read(const Job& job, int row, int group, float (&logits)[4]) {
    const float4 loaded = reinterpret_cast<const float4*>(job.values(row))[group * 32 + lane_index()];
    logits[0] = loaded.x, logits[1] = loaded.y, logits[2] = loaded.z, logits[3] = loaded.w;
  }
};

struct RawLogits {
  static constexpr Statistic peaks = raw_peak;
  static constexpr Statistic masses = raw_mass;
  static constexpr int batch = 1;

  __device__ __forceinline__ static void read(const Job& job, int row, int group, float (&logits)[4]) {
    LogitReader(job, group).read(row, logits);
  }
};

// Every thread of the block makes every call. Thread t answers for the slots t, t + pick_threads and so on.
template <typename Logits>
class Vocabulary {
 public:
  // Finds the greatest logit, and a floor that at least `count` tokens reach, if there are as many.
  __device__ __forceinline__ Vocabulary(const Job& job, Workbench& bench, int count) : job_(job), bench_(bench) {
    uint32_t own = to_ordered(excluded);
    for_slots([&](int slot) { own = max(own, to_ordered(statistic(Logits::peaks, slot))); });
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) own = max(own, __shfl_xor_sync(whole_warp, own, distance));
    if (lane_index() < 4) bench.subset_peaks[warp_index() * 4 + lane_index()] = own;
    __syncthreads();
    // Eight threads rank each subset's peak.
    const int subset = threadIdx.x / 8;
    const uint32_t ranked = bench.subset_peaks[subset];
    int rank = 0;
#pragma unroll
    for (int i = 0; i < subset_count; i += 8) {
      const int other = i + threadIdx.x % 8;
      rank += bench.subset_peaks[other] >= ranked + (other < subset ? 0 : 1) ? 1 : 0;
    }
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) rank += __shfl_xor_sync(whole_warp, rank, distance);
    if (threadIdx.x % 8 == 0 && rank == 0) bench.top = ranked;
    if (threadIdx.x % 8 == 0 && rank == count - 1) bench.floor = ranked;
    if (threadIdx.x < max_shortlist) bench.shortlist[threadIdx.x] = no_key;
    if (threadIdx.x == 0) bench.candidate_count = 0;
    __syncthreads();
    top_ = from_ordered(bench.top);
    floor_ = count > 0 && count <= subset_count ? max(Key{bench.floor} << 32, any_key) : any_key;
  }

  __device__ __forceinline__ float top() const { return top_; }

  // The bound that keeps the best `count` tokens, the constructor's count.
  __device__ __forceinline__ Key bound_by_count(int count) const { return bound(floor_, true, count); }

  // Fills the workbench's shortlist with those tokens.
  __device__ __forceinline__ void make_shortlist(int count) const {
    int found = collect(floor_);
    if (found > max_candidates) {
      const Key exact = bound_by_count(count);
      if (threadIdx.x == 0) bench_.candidate_count = 0;
      __syncthreads();
      found = collect(exact);
    }
    if (threadIdx.x < found) {
      const Key key = bench_.candidates[threadIdx.x];
      int rank = 0;
      for (int i = 0; i < found; ++i) rank += bench_.candidates[i] > key ? 1 : 0;
      if (rank < count) bench_.shortlist[rank] = key;
    }
    __syncthreads();
  }

  // The next three are of the tokens from `lower` up.
  __device__ __forceinline__ Key bound_by_mass(Key lower, float share) const {
    return bound(weighty(lower), false, __float2ull_ru(fmaxf(share * mass(lower), 1) * mass_unit));
  }

  // In units of the best token's.
  __device__ __forceinline__ float mass(Key lower) const {
    float sum = 0;
    if (lower == any_key) {
      for_slots([&](int slot) {
        const float greatest = statistic(Logits::peaks, slot);
        if (greatest != excluded) sum += statistic(Logits::masses, slot) * __expf(greatest - top_);
      });
    } else {
      visit(weighty(lower), greatest_key, [&](Key key) { sum += __expf(key_value(key) - top_); });
    }
    return warp_sum(across_warps(bench_, warp_sum(sum)));
  }

  // greatest_key if there is none.
  __device__ __forceinline__ Key least(Key lower) const {
    Key found = greatest_key;
    visit(lower, greatest_key, [&](Key key) { found = min(found, key); });
    return ~warp_max(across_warps(bench_, warp_max(~found)));
  }

  // Calls `action` with the keys from `lower` to `upper`, in the groups whose slots are `wanted`.
  template <typename Action, typename Wanted>
  __device__ __forceinline__ void visit(Key lower, Key upper, const Action& action, const Wanted& wanted) const {
    const float least_value = key_value(lower);
    const float greatest_value = key_value(upper);
    for_slots([&](int slot) {
      uint32_t lanes = __ballot_sync(whole_warp, reaches(slot, lower) && wanted(slot));
      while (lanes != 0) {
        int groups[Logits::batch];
        float logits[Logits::batch][4];
#pragma unroll
        for (int i = 0; i < Logits::batch; ++i) {
          groups[i] = lanes != 0 ? transposed(slot - lane_index() + __ffs(lanes) - 1) : -1;
          lanes &= lanes - 1;
          Logits::read(job_, blockIdx.x, groups[i] >= 0 ? groups[i] : groups[0], logits[i]);
        }
#pragma unroll
        for (int i = 0; i < Logits::batch; ++i) {
          if (groups[i] < 0) break;
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            if (logits[i][j] < least_value || logits[i][j] > greatest_value) continue;
            const Key key = make_key(logits[i][j], groups[i] * group_size + lane_index() * 4 + j);
            if (key >= lower && key <= upper) action(key);
          }
        }
      }
    });
  }

  template <typename Action>
  __device__ __forceinline__ void visit(Key lower, Key upper, const Action& action) const {
    visit(lower, upper, action, [](int) { return true; });
  }

  template <typename Action>
  __device__ __forceinline__ void for_slots(const Action& action) const {
#pragma unroll 1
    for (int slot = threadIdx.x; slot < slot_count(job_.call.group_count); slot += pick_threads) action(slot);
  }

  __device__ __forceinline__ float statistic(Statistic which, int slot) const {
    return transposed(slot) < job_.call.group_count ? job_.statistics(blockIdx.x, which)[slot] : excluded;
  }

  __device__ __forceinline__ bool reaches(int slot, Key lower) const {
    return to_ordered(statistic(Logits::peaks, slot)) >= lower >> 32;
  }

 private:
  // Masses are counted in units of 2^-36 of the best token's, so tokens more than 25.7 below it have none.
  static constexpr float mass_unit = 1ULL << 36;
  static constexpr int window_count = 6;
  static constexpr float window_depth = 3;
  __device__ __forceinline__ Key weighty(Key lower) const { return max(lower, least_key(top_ - 25.7F)); }

  __device__ __forceinline__ int collect(Key lower) const {
    visit(lower, greatest_key, [&](Key key) {
      const int place = atomicAdd(&bench_.candidate_count, 1);
      if (place < max_candidates) bench_.candidates[place] = key;
    });
    __syncthreads();
    return bench_.candidate_count;
  }

  // The bound, from `lower` up, that keeps the best tokens up to a `wanted` count or mass. It looks down from the top a
  // window at a time, since the first few hold few tokens and nearly all the mass.
  __device__ __forceinline__ Key bound(Key lower, bool by_count, uint64_t wanted) const {
    Key high = make_key(top_, 0);
#pragma unroll 1
    for (int window = 1;; ++window) {
      const Key low = window < window_count ? max(lower, least_key(top_ - window * window_depth)) : lower;
      if (low > high) continue;
      const Key found = select(low, high, by_count, wanted);
      if (found != no_key) return found;
      if (low == lower) return lower;
      high = low - 1;
    }
  }

  // A radix selection of the bound within a window. If that is too light, it returns no_key and lessens `wanted`.
  __device__ __forceinline__ Key select(Key low, Key high, bool by_count, uint64_t& wanted) const {
    while (true) {
      const int shift = max(64 - __clzll(high - low) - bin_bits, 0);
      const int first_bin = threadIdx.x * 2;
      for (int bin = first_bin; bin < first_bin + 2; ++bin) {
        bench_.weights[0][bin] = bench_.weights[1][bin] = bench_.counts[bin] = 0;
      }
      __syncthreads();
      visit(low, high, [&](Key key) {
        const int bin = (high - key) >> shift;
        atomicAdd(&bench_.counts[bin], 1);
        if (!by_count) add_mass(bin, key_value(key));
      });
      __syncthreads();

      const auto weight = [&](int bin) -> uint64_t {
        return by_count ? bench_.counts[bin] : uint64_t{bench_.weights[1][bin]} << 32 | bench_.weights[0][bin];
      };
      const uint64_t first = weight(first_bin);
      const uint64_t both = first + weight(first_bin + 1);
      const uint64_t in_warp = warp_prefix_sum(both);
      const uint64_t by_warp = across_warps(bench_, in_warp);
      const uint64_t through = warp_prefix_sum(by_warp);
      const uint64_t total = __shfl_sync(whole_warp, through, 31);
      const uint64_t before = __shfl_sync(whole_warp, through - by_warp, warp_index()) + in_warp - both;
      if (total < wanted) {
        wanted -= total;
        return no_key;
      }
      if (before < wanted && wanted <= before + both) {
        const bool second = before + first < wanted;
        bench_.chosen_bin = first_bin + second;
        bench_.alone_in_bin = bench_.counts[first_bin + second] == 1;
        bench_.weight_before = second ? before + first : before;
      }
      __syncthreads();
      wanted -= bench_.weight_before;
      high -= static_cast<Key>(bench_.chosen_bin) << shift;
      low = high - min(high - low, (Key{1} << shift) - 1);
      if (bench_.alone_in_bin || shift == 0) return low;
    }
  }

  __device__ __forceinline__ void add_mass(int bin, float logit) const {
    const uint64_t mass = __float2ull_rn(__expf(logit - top_) * mass_unit);
    const uint32_t low = mass;
    const uint32_t high = (mass + atomicAdd(&bench_.weights[0][bin], low)) >> 32;
    if (high != 0) atomicAdd(&bench_.weights[1][bin], high);
  }

  const Job& job_;
  Workbench& bench_;
  float top_;
  Key floor_;
};

}  // namespace pergola::cuda::sampling
