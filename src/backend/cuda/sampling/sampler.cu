#include <algorithm>

#include "backend/cuda/host_memory.cuh"
#include "backend/cuda/sampling/pick.cuh"
#include "backend/cuda/sampling/survey.cuh"
#include "core/error.h"

namespace pergola::cuda {

using sampling::slice_tokens;

struct Sampler::State {
  explicit State(const WorkspaceShape& shape)
      : token_count(shape.token_count),
        slice_count(divide_up(shape.config.vocabulary_size, slice_tokens)),
        mask_words(slice_count * slice_tokens / 32),
        masks(allocate_pinned<uint32_t>(size_t{max_decode_rows} * mask_words)),
        slice_starts(allocate_pinned<int32_t>(size_t{max_decode_rows} * (slice_count + 1))),
        adjustments(allocate_pinned<Adjustment>(size_t{max_decode_rows} * max_adjustments)),
        picks(allocate_pinned<Pick>(max_decode_rows)) {}

  // Tokens past the end of a short mask are not allowed.
  void stage_mask(size_t row, std::span<const uint32_t> mask) const {
    uint32_t* target = &masks[row * mask_words];
    std::fill(std::copy_n(mask.begin(), std::min<size_t>(mask.size(), mask_words), target), target + mask_words, 0);
  }

  void stage_adjustments(size_t row, std::span<const Adjustment> list) const {
    if (list.size() > max_adjustments) throw Error("a draw adjusts more tokens than the sampler holds");
    std::ranges::copy(list, &adjustments[row * max_adjustments]);
    for (int slice = 0; slice <= slice_count; ++slice) {
      const auto start = std::ranges::lower_bound(list, slice * slice_tokens, {}, &Adjustment::token);
      slice_starts[row * (slice_count + 1) + slice] = static_cast<int32_t>(start - list.begin());
    }
  }

  int token_count;
  int slice_count;
  int mask_words;
  Pinned<uint32_t> masks;
  Pinned<int32_t> slice_starts;
  Pinned<Adjustment> adjustments;
  Pinned<Pick> picks;
};

Sampler::Sampler(const WorkspaceShape& shape) : state_(std::make_unique<State>(shape)) {}
Sampler::~Sampler() = default;

std::span<const Pick> Sampler::sample(const Queue& queue, const SampleCall& call, std::span<const Draw> draws) {
  if (draws.empty()) return {};
  if (draws.size() > max_decode_rows) throw Error("a step has more draws than the sampler holds");
  const State& state = *state_;
  sampling::Job job = {.call = call,
                       .token_count = state.token_count,
                       .mask_words = state.mask_words,
                       .slice_count = state.slice_count,
                       .masks = state.masks.get(),
                       .slice_starts = state.slice_starts.get(),
                       .adjustments = state.adjustments.get(),
                       .picks = state.picks.get()};
  for (size_t row = 0; row < draws.size(); ++row) {
    const Draw& draw = draws[row];
    job.draws[row] = {.seed = draw.seed,
                      .position = draw.position,
                      .temperature = draw.temperature > 0 ? draw.temperature : 0,
                      .top_k = draw.top_k < state.token_count ? draw.top_k : 0,
                      .top_p = draw.top_p,
                      .min_p = draw.min_p,
                      .xtc_threshold = draw.xtc_threshold,
                      .top_token_count = static_cast<int16_t>(std::clamp(draw.top_token_count, -1, max_top_tokens)),
                      .adjusted = !draw.adjustments.empty(),
                      .masked = !draw.mask.empty()};
    if (!draw.adjustments.empty()) state.stage_adjustments(row, draw.adjustments);
    if (!draw.mask.empty()) state.stage_mask(row, draw.mask);
    state.picks[row] = {};
  }
  const int rows = static_cast<int>(draws.size());
  launch(queue, sampling::survey_kernel,
         {dim3(divide_up(call.group_count, sampling::survey_groups), rows), sampling::survey_threads}, job);
  launch(queue, sampling::pick_kernel, {dim3(rows), sampling::pick_threads}, job);
  return {state.picks.get(), draws.size()};
}

}  // namespace pergola::cuda
