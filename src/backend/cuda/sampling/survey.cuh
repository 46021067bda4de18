#pragma once

#include "backend/cuda/sampling/job.cuh"

// The sampler's first kernel, which spreads over the card. A warp finishes one group of one draw's logits and notes its
// statistics, by which the second kernel can pass over nearly all groups.
namespace pergola::cuda::sampling {

inline constexpr int survey_threads = survey_groups * 32;

// A block's share of its draw's mask and adjustments, by index.
struct Rules {
  uint32_t mask[slice_tokens / 32];
  alignas(16) float penalties[slice_tokens];
  alignas(16) float biases[slice_tokens];
  Token first_tokens[survey_groups];
  int bounds[2];
};

// Few threads read the host's memory, since the bus takes few requests at a time.
__device__ __forceinline__ void fetch_rules(const Job& job, int row, Rules& rules) {
  const DeviceDraw& draw = job.draws[row];
  const auto first_token = [&](int group) {
    return job.first_token(min(static_cast<int>(blockIdx.x) * survey_groups + group, job.call.group_count - 1));
  };
  const int thread = threadIdx.x;
  if (draw.masked && thread < slice_tokens / 32) {
    rules.mask[thread] = job.masks[row * job.mask_words + first_token(thread / 4) / 32 + thread % 4];
  }
  if (draw.adjusted) {
    const int lane = lane_index();
    if (warp_index() == survey_groups - 1 && lane < survey_groups) {
      rules.first_tokens[lane] = first_token(lane);
      if (lane < 2) {
        const int slice = first_token(lane * (survey_groups - 1)) / slice_tokens + lane;
        rules.bounds[lane] = job.slice_starts[row * (job.slice_count + 1) + slice];
      }
    }
    reinterpret_cast<float4*>(rules.penalties)[thread] = {1, 1, 1, 1};
    reinterpret_cast<float4*>(rules.biases)[thread] = {};
    __syncthreads();
    for (int i = rules.bounds[0] + thread; i < rules.bounds[1]; i += survey_threads) {
      const Adjustment adjustment = job.adjustments[row * max_adjustments + i];
      for (int group = 0; group < survey_groups; ++group) {
        const unsigned offset = adjustment.token - rules.first_tokens[group];
        if (offset >= group_size) continue;
        rules.penalties[group * group_size + offset] = adjustment.penalty;
        rules.biases[group * group_size + offset] = adjustment.bias;
      }
    }
  }
  __syncthreads();
}

__device__ __forceinline__ float group_max(const float (&values)[4]) {
  return warp_max(fmaxf(fmaxf(values[0], values[1]), fmaxf(values[2], values[3])));
}

__device__ __forceinline__ float sum_of_exponentials(const float (&logits)[4], float greatest) {
  float sum = 0;
#pragma unroll
  for (const float logit : logits) sum += logit == excluded ? 0 : __expf(logit - greatest);
  return warp_sum(sum);
}

__global__ void __launch_bounds__(survey_threads, 3) survey_kernel(const __grid_constant__ Job job) {
  __shared__ Rules rules;
  release_dependents();
  const int row = blockIdx.y;
  const DeviceDraw& draw = job.draws[row];
  if (draw.masked || draw.adjusted) fetch_rules(job, row, rules);
  const int group = blockIdx.x * survey_groups + warp_index();
  const LogitReader reader(job, min(group, job.call.group_count - 1));
  await_inputs();
  if (group >= job.call.group_count) return;

  const auto note = [&](Statistic statistic, float value) {
    if (lane_index() == 0) job.statistics(row, statistic)[transposed(group)] = value;
  };
  float logits[4];
  reader.read(row, logits);
  if (draw.top_token_count >= 0) {
    const float raw = group_max(logits);
    note(raw_peak, raw);
    note(raw_mass, sum_of_exponentials(logits, raw));
  }

  const uint32_t allowed = draw.masked ? rules.mask[threadIdx.x / 8] >> threadIdx.x % 8 * 4 : ~0U;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    bool kept = logits[i] != excluded && (allowed >> i & 1) != 0;
    float logit = logits[i];
    if (draw.adjusted) {
      const float penalty = rules.penalties[threadIdx.x * 4 + i];
      const float bias = rules.biases[threadIdx.x * 4 + i];
      kept = kept && bias != excluded;
      logit = __fadd_rn(logit > 0 ? logit / penalty : logit * penalty, bias);
    }
    if (draw.temperature != 0) logit /= draw.temperature;
    logits[i] = kept ? finite(logit) : excluded;
  }
  reinterpret_cast<float4*>(job.values(row))[group * 32 + lane_index()] = {logits[0], logits[1], logits[2], logits[3]};
  const float greatest = group_max(logits);
  note(peak, greatest);

  if (!draw.has_shortlist()) {
    note(group_mass, sum_of_exponentials(logits, greatest));
#pragma unroll
    for (int i = 0; i < 4; ++i) logits[i] = noisy(logits[i], draw, reader.token() + i);
    note(best_score, group_max(logits));
  }
}

}  // namespace pergola::cuda::sampling
