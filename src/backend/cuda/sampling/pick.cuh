#pragma once

#include "backend/cuda/sampling/vocabulary.cuh"

// The sampler's second kernel: one block makes one draw's cuts and its pick.
namespace pergola::cuda::sampling {

// The workbench's shortlist in the registers of one warp, answering the questions that a Vocabulary does.
class Shortlist {
 public:
  __device__ __forceinline__ explicit Shortlist(const Workbench& bench)
      : keys{bench.shortlist[lane_index() * 2], bench.shortlist[lane_index() * 2 + 1]},
        top_(key_value(bench.shortlist[0])) {
    static_assert(max_shortlist == 2 * 32);
  }

  __device__ __forceinline__ float top() const { return top_; }

  __device__ __forceinline__ Key bound_by_mass(Key lower, float share) const {
    const float first = weight(0, lower);
    const float through = warp_prefix_sum(first + weight(1, lower));
    const float wanted = share * __shfl_sync(whole_warp, through, 31);
    const float earlier = __shfl_up_sync(whole_warp, through, 1);
    const float before = lane_index() == 0 ? 0 : earlier;
    Key last = lane_index() == 0 || before < wanted ? keys[0] : greatest_key;
    if (before + first < wanted) last = keys[1];
    return max(~warp_max(~last), lower);
  }

  __device__ __forceinline__ float mass(Key lower) const { return warp_sum(weight(0, lower) + weight(1, lower)); }

  __device__ __forceinline__ Key least(Key lower) const {
    return ~warp_max(~(keys[1] >= lower ? keys[1] : keys[0] >= lower ? keys[0] : greatest_key));
  }

  const Key keys[2];

 private:
  __device__ __forceinline__ float weight(int i, Key lower) const {
    return keys[i] >= lower ? __expf(key_value(keys[i]) - top_) : 0;
  }

  float top_;
};

struct Survivors {
  Key lower;
  Key upper;
};

// Top-p, min-p and XTC, of the tokens from `lower` up. One token always survives.
template <typename Tokens>
__device__ __forceinline__ Survivors cut(const Tokens& tokens, const DeviceDraw& draw, Key lower) {
  const auto from_mass = [&](float mass) { return max(lower, least_key(tokens.top() + logf(mass))); };
  if (draw.top_p < 1) lower = tokens.bound_by_mass(lower, fmaxf(draw.top_p, 0));
  if (draw.min_p > 0) lower = from_mass(fminf(draw.min_p, 1));
  if (draw.xtc_threshold > 0) return {lower, tokens.least(from_mass(draw.xtc_threshold * tokens.mass(lower)))};
  return {lower, greatest_key};
}

// Gives lane i the warp's i-th greatest key, for the first ranked_token_count lanes. A lane's keys must be falling.
template <int count>
__device__ __forceinline__ Key rank_in_warp(Key (&keys)[count]) {
  Key ranked = no_key;
#pragma unroll
  for (int rank = 0; rank < ranked_token_count; ++rank) {
    const Key best = warp_max(keys[0]);
    if (lane_index() == rank) ranked = best;
    if (keys[0] == best) {
#pragma unroll
      for (int i = 0; i < count; ++i) keys[i] = i + 1 < count ? keys[i + 1] : no_key;
    }
  }
  return ranked;
}

__device__ __forceinline__ Key score(const Job& job, const Survivors& survivors, Key key) {
  if (key < survivors.lower || key > survivors.upper) return no_key;
  return make_key(noisy(key_value(key), job.draws[blockIdx.x], job.token(key_index(key))), key_index(key));
}

// These two return the ranked tokens in the first lanes of the first warp.
__device__ __forceinline__ Key draw_from_shortlist(const Job& job, Workbench& bench) {
  const DeviceDraw& draw = job.draws[blockIdx.x];
  const int count = draw.temperature == 0 ? ranked_token_count : draw.top_k;
  Vocabulary<AdjustedLogits>(job, bench, count).make_shortlist(count);
  if (warp_index() != 0) return no_key;
  if (draw.temperature == 0) return bench.shortlist[lane_index()];
  const Shortlist shortlist(bench);
  const Survivors survivors = cut(shortlist, draw, any_key);
  const Key first = score(job, survivors, shortlist.keys[0]);
  const Key second = score(job, survivors, shortlist.keys[1]);
  Key scores[2] = {max(first, second), min(first, second)};
  return rank_in_warp(scores);
}

__device__ __forceinline__ Key draw_from_vocabulary(const Job& job, Workbench& bench) {
  const DeviceDraw& draw = job.draws[blockIdx.x];
  const Vocabulary<AdjustedLogits> tokens(job, bench, draw.top_k);
  if (tokens.top() == excluded) return no_key;
  const Survivors survivors = cut(tokens, draw, draw.top_k > 0 ? tokens.bound_by_count(draw.top_k) : any_key);

  // Each warp tries its most promising group. The fourth best of what they find rules out most of the others.
  Key promise = no_key;
  tokens.for_slots([&](int slot) {
    if (tokens.reaches(slot, survivors.lower))
      promise = max(promise, make_key(tokens.statistic(best_score, slot), slot));
  });
  promise = warp_max(promise);
  Key found = no_key;
  tokens.visit(
      survivors.lower, survivors.upper, [&](Key key) { found = max(found, score(job, survivors, key)); },
      [&](int slot) { return slot == key_index(promise); });
  Key by_warp[1] = {across_warps(bench, warp_max(found))};
  const Key floor = __shfl_sync(whole_warp, rank_in_warp(by_warp), ranked_token_count - 1);

  Key best[ranked_token_count] = {};
  tokens.visit(
      survivors.lower, survivors.upper,
      [&](Key key) {
        key = score(job, survivors, key);
#pragma unroll
        for (Key& held : best) {
          const Key lesser = min(held, key);
          held = max(held, key);
          key = lesser;
        }
      },
      [&](int slot) { return make_key(tokens.statistic(best_score, slot), 0) >= floor; });
  const Key ranked = rank_in_warp(best);
  if (lane_index() < ranked_token_count) bench.candidates[lane_index() * 32 + warp_index()] = ranked;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < ranked_token_count; ++i) best[i] = bench.candidates[i * 32 + lane_index()];
  return rank_in_warp(best);
}

// `picked` is given in the first thread.
__device__ __forceinline__ void report_probabilities(const Job& job, Workbench& bench, Key picked) {
  const int count = job.draws[blockIdx.x].top_token_count;
  __syncthreads();
  const Vocabulary<RawLogits> tokens(job, bench, count);
  if (count > 0) tokens.make_shortlist(count);
  const float log_mass = logf(tokens.mass(any_key));
  if (warp_index() != 0) return;

  Pick& pick = job.picks[blockIdx.x];
  const Key key = bench.shortlist[lane_index()];
  if (key != no_key) pick.top[lane_index()] = {job.token(key_index(key)), key_value(key) - tokens.top() - log_mass};
  picked = __shfl_sync(whole_warp, picked, 0);
  if (picked == no_key) return;
  float logits[4];
  RawLogits::read(job, blockIdx.x, key_index(picked) / group_size, logits);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (lane_index() * 4 + i == key_index(picked) % group_size)
      pick.log_probability = logits[i] - tokens.top() - log_mass;
  }
}

// The picks start as the host cleared them.
__global__ void __launch_bounds__(pick_threads, 1) pick_kernel(const __grid_constant__ Job job) {
  __shared__ Workbench bench;
  const DeviceDraw& draw = job.draws[blockIdx.x];
  await_inputs();
  const Key ranked = draw.has_shortlist() ? draw_from_shortlist(job, bench) : draw_from_vocabulary(job, bench);
  if (threadIdx.x < ranked_token_count && ranked != no_key) {
    job.picks[blockIdx.x].ranked[threadIdx.x] = {job.token(key_index(ranked)), key_value(ranked)};
  }
  if (draw.top_token_count >= 0) report_probabilities(job, bench, ranked);
}

}  // namespace pergola::cuda::sampling
