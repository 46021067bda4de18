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
  const auto reorder = [](int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
  int keys[4 * max_expert_groups];
#pragma unroll
  for (int i = 0; i < 4 * max_expert_groups; ++i) {
    const float4 four = logits[i / 4];
    const float logit = i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
    const int expert = i / 4 * group_size + 4 * lane_index() + i % 4;
    keys[i] = expert < config.count ? (reorder(__float_as_int(logit)) | number_mask) - expert : INT_MIN;
  }
  Choice mine = {0, -INFINITY};
  for (int choice = 0; choice < config.chosen; ++choice) {
    int best = keys[0];
#pragma unroll
    for (int i = 1; i < 4 * max_expert_groups; ++i) best = max(best, keys[i]);
    best = __reduce_max_sync(whole_warp, best);
#pragma unroll
    for (int& key : keys) key = key == best ? INT_MIN : key;
    // Only broken logits can leave no key, and must not leave the stack.
    if (lane_index() == choice) mine = {min(~best & number_mask, config.count - 1), __int_as_float(reorder(best))};
  }
  return mine;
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
