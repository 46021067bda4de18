#include "engine/planner/comparison.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

namespace pergola {
namespace {

constexpr double turn_prompt_tokens = 4096;
constexpr double turn_output_tokens = 512;

// The simpler plan is kept unless the other is clearly faster, and gives up little else.
constexpr double greatest_turn_share = 0.9;
constexpr double least_context_share = 0.85;
// A long prompt is the longest wait that a user meets, so no gain in decoding makes up for more.
constexpr double least_prefill_share = 2.0 / 3;

std::string speeds(const Plan& plan) {
  return fmt::format("{:.0f} tokens/s decoding and {:.0f} reading a prompt", plan.decode_tokens_per_second,
                     plan.prefill_tokens_per_second);
}

double slowest_link(const Plan& plan) {
  double rate = std::numeric_limits<double>::infinity();
  for (const StagePlan& stage : plan.stages) {
    if (stage.device.kind == DeviceKind::cuda) rate = std::min(rate, stage.device.link_bytes_per_second);
  }
  return rate;
}

// Empty if there is none.
std::string objection(const Plan& simple, const Plan& other) {
  if (other.context < least_context_share * simple.context)
    return fmt::format("holds a context of only {}", other.context);
  if (turn_seconds(other) > greatest_turn_share * turn_seconds(simple)) return "gains too little";
  return "";
}

}  // namespace

double turn_seconds(const Plan& plan) {
  return turn_prompt_tokens / plan.prefill_tokens_per_second + turn_output_tokens / plan.decode_tokens_per_second;
}

Comparison compare_splits(const Plan& by_layers, const Plan& by_tensors) {
  const bool slows_prompts =
      by_tensors.prefill_tokens_per_second < least_prefill_share * by_layers.prefill_tokens_per_second;
  const std::string reason =
      slows_prompts ? fmt::format("slows prompts too much on a link of {}", format_rate(slowest_link(by_tensors)))
                    : objection(by_layers, by_tensors);
  return {reason.empty(), fmt::format("Split by layers (-sm layer), the estimate is {}; by tensors (-sm tensor), {}, "
                                      "which {}.",
                                      speeds(by_layers), speeds(by_tensors), reason.empty() ? "is better" : reason)};
}

Comparison compare_offloads(const Plan& on_cpu, const Plan& streaming) {
  if (const std::string reason = objection(on_cpu, streaming); !reason.empty()) {
    return {false, fmt::format("The CPU reads prompts too. Sending its weights over a link of {} {}.",
                               format_rate(slowest_link(streaming)), reason)};
  }
  return {true, fmt::format("Chunks of {} tokens or more run the CPU's feed-forward weights on the GPU, from a copy in "
                            "{} of host memory. Without that (--no-op-offload), the estimate is {}.",
                            streaming.streaming_rows, format_bytes(streaming.pinned_bytes), speeds(on_cpu))};
}

Comparison compare_expert_homes(const Plan& on_cpu, const Plan& cached) {
  if (const std::string reason = objection(on_cpu, cached); !reason.empty()) {
    return {false,
            fmt::format("With the last used experts on the GPU instead (--expert-cache max), the estimate is {}, "
                        "which {}. It decodes faster where text favours some experts.",
                        speeds(cached), reason)};
  }
  return {true, fmt::format("With experts on the CPU instead (--expert-cache 0), the estimate is {}.", speeds(on_cpu))};
}

}  // namespace pergola
