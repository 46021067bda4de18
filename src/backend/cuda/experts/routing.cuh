#pragma once

#include "backend/cuda/experts/experts.cuh"

namespace pergola::cuda {

inline constexpr int max_expert_groups = 4;
inline constexpr int max_chosen = 15;

// What the router has decided.
struct Choices {
  ExpertConfig config;
  int32_t* experts;  // As in Mixture.
  float* weights;
};

inline Choices take_choices(const ExpertConfig& config, int row_count, std::span<std::byte>& space) {
  if (config.count > max_expert_groups * group_size || config.chosen > max_chosen) {
    fail("the CUDA back end takes at most {} experts, {} of them chosen", max_expert_groups * group_size, max_chosen);
  }
  return {config, take<int32_t>(space, row_count * config.chosen), take<float>(space, row_count * (config.chosen + 1))};
}

// A row's router logits as a warp holds them.
using Logits = float4[max_expert_groups];

// A lane's choice of that number, if there are so many.
struct Choice {
  int expert;
  float logit;
};

// Picks a row's experts with a whole warp. Each logit becomes an integer of the same order whose low bits, well below
// its precision, are the expert's number, so that one instruction finds the next best.
__device__ __forceinline__ Choice choose(const Logits& logits, const ExpertConfig& config) {
  constexpr int number_mask = max_expert_groups * group_size - 1;
  uint32_t keys[4 * max_expert_groups];
#pragma unroll
  for (int i = 0; i < 4 * max_expert_groups; ++i) {
    const float4 four = logits[i / 4];
    const float logit = i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
    const int expert = i / 4 * group_size + 4 * lane_index() + i % 4;
    keys[i] = expert < config.count ? (to_ordered(logit) | number_mask) - expert : 0;
  }
  uint32_t mine = 0;
  uint32_t best = 0;
#pragma unroll 1
  for (int choice = 0; choice < config.chosen; ++choice) {
    // Less the last best, with wrapping, the greatest key is the next below it.
    uint32_t below[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * max_expert_groups; ++i) below[i % 4] = max(below[i % 4], keys[i] - best);
    best += __reduce_max_sync(whole_warp, max(max(below[0], below[1]), max(below[2], below[3])));
    if (lane_index() == choice) mine = best;
  }
  // Only broken logits can leave no key, and must not leave the stack.
  return {min(static_cast<int>(~mine & number_mask), config.count - 1),
          lane_index() < config.chosen ? from_ordered(mine) : -INFINITY};
}

// Lane 0 gives `shared_logit`.
__device__ __forceinline__ void store_choices(const Choices& choices, int row, Choice choice, float shared_logit) {
  const int lane = lane_index();
  const int chosen = choices.config.chosen;
  const float share = __expf(choice.logit - __shfl_sync(whole_warp, choice.logit, 0));
  const float weight = __fdividef(share, warp_sum(share));
  float* weights = choices.weights + row * (chosen + 1);
  if (lane < chosen) choices.experts[row * chosen + lane] = choice.expert, weights[lane] = weight;
  if (lane == 0) weights[chosen] = sigmoid(shared_logit);
}

}  // namespace pergola::cuda
