// Times the DeltaNet kernels and the sampler on random products of the real shapes, in microseconds.
#include <chrono>
#include <cstdio>
#include <numeric>

#include "backend/cuda/delta/delta.cuh"
#include "backend/cuda/delta/scratch.h"
#include "backend/cuda/sampling/sampler.cuh"
#include "backend/cuda/sampling/scratch.h"
#include "kernel_timing.cuh"

namespace pergola::cuda::timing {
namespace {

constexpr int layer_count = 48;  // Enough that no state stays in the L2 cache.
constexpr int slot_count = 8;
constexpr int prefill_rows = 4096;
constexpr int vocabulary_size = 248320;

std::vector<int> chain(int count) {
  std::vector<int> parents(count);
  std::iota(parents.begin(), parents.end(), -1);
  return parents;
}

// EXL3 products: in four fp32 parts, or for a long prefill in halves.
ProductView random_product(Arena& arena, int outputs, int rows, bool long_prefill, float deviation = 1) {
  const int stride = round_up(outputs, group_size);
  const size_t count = static_cast<size_t>(rows) * stride;
  ProductView view = {.stride = stride, .output_count = outputs};
  if (outputs >= group_size) view.output_scales = arena.random<__half>(stride, 0.01F, deviation);
  if (long_prefill) {
    view.sums = arena.random<__half>(count);
    view.half_precision = true;
    view.row_scales = arena.random(rows, 0.1F, 1);
  } else {
    view.sums = arena.random(4 * count, 0.5F);
    view.part_count = 4;
    view.part_stride = static_cast<int>(count);
    view.square_sums = arena.random(rows * max_hidden_groups, 1, group_size);
    view.input_count = 4096;
  }
  return view;
}

DeltaCall random_call(Arena& arena, const DeltaLayer& layer, int rows, bool long_prefill) {
  const int heads = layer.config.value_head_count;
  const int width = heads * delta_head_size;
  return {.layer = layer,
          .epsilon = 1e-6F,
          .mixed = random_product(arena, width + 2 * layer.config.key_head_count * delta_head_size, rows, long_prefill),
          .gate = random_product(arena, width, rows, long_prefill),
          .a = random_product(arena, heads, rows, long_prefill),
          .b = random_product(arena, heads, rows, long_prefill),
          .output = {.values = arena.zeros(sizeof(__half) * rows * width),
                     .group_scales = arena.zeros<float2>(rows * heads),
                     .input_scales = arena.random<__half>(width),
                     .row_capacity = rows,
                     .group_count = heads,
                     .form = long_prefill ? OperandForm::plain : OperandForm::bytes}};
}

StepView decode_step(Arena& arena, const std::vector<int>& parents, int run_count) {
  const int count = static_cast<int>(parents.size());
  std::vector<DeviceRun> runs;
  std::vector<DeviceRow> rows;
  for (int run = 0; run < run_count; ++run) {
    runs.push_back({.slot = run,
                    .first_row = run * count,
                    .row_count = count,
                    .accepted = {0, 1, 2},
                    .accepted_count = std::min(count, 3)});
    for (int row = 0; row < count; ++row) {
      const uint32_t above = parents[row] < 0 ? 0 : rows[parents[row]].ancestors;
      rows.push_back({.run = run, .parent = parents[row], .ancestors = above | 1U << row});
    }
  }
  return {
      .run_count = run_count, .row_count = run_count * count, .runs = arena.upload(runs), .rows = arena.upload(rows)};
}

void time_delta(std::span<const Queue> queues, const char* model, int heads) {
  Arena arena;
  const WorkspaceShape shape = {.config = {.delta = {16, heads}}, .prefill_rows = prefill_rows};
  const size_t state_bytes = delta_state_bytes * heads;
  const size_t log_bytes = delta_log_bytes * heads;
  const DeltaLayer layer = {.config = shape.config.delta,
                            .convolution = arena.random((32 + heads) * delta_head_size * convolution_taps, 0.5F),
                            .decay = arena.random(heads, 0.01F, -0.1F),
                            .time_bias = arena.random(heads),
                            .norm = arena.random(delta_head_size),
                            .states = {arena.zeros(state_bytes * layer_count * slot_count), state_bytes * layer_count},
                            .logs = {arena.zeros(log_bytes * layer_count * slot_count), log_bytes * layer_count}};
  DeltaCall call = random_call(arena, layer, max_decode_rows, false);
  const auto report = [&](const char* name, int count) {
    std::printf("%-4s %-28s", model, name);
    for (const Queue& queue : queues) {
      std::printf(" %8.2f", time_between_stand_ins(queue, count, [&](int index) {
                    call.layer.states.base = layer.states.base + index * state_bytes;
                    call.layer.logs.base = layer.logs.base + index * log_bytes;
                    recur(queue, call);
                  }));
    }
    std::printf("\n");
  };
  const auto decode = [&](const char* name, const std::vector<int>& parents, int run_count) {
    call.step = decode_step(arena, parents, run_count);
    report(name, layer_count);
  };
  decode("1 row", chain(1), 1);
  decode("a chain of 5", chain(5), 1);
  decode("a chain of 16", chain(16), 1);
  decode("a tree of 16", {-1, 0, 1, 2, 3, 3, 2, 1, 7, 1, 0, 10, 11, 10, 0, 0}, 1);
  decode("8 streams of 1 row", chain(1), slot_count);
  decode("8 streams of 5 rows", chain(5), slot_count);

  std::byte* scratch = arena.zeros(delta_scratch_bytes(shape));
  const auto prefill = [&](const char* name, int rows) {
    call = random_call(arena, layer, rows, rows > max_decode_rows);
    call.scratch = scratch;
    call.step = {.kind = StepKind::prefill, .run_count = 1, .row_count = rows, .runs = arena.zeros<DeviceRun>(1)};
    report(name, 4);
  };
  prefill("prefill of 32", 32);
  prefill("prefill of 512", 512);
  prefill("prefill of 4,096", prefill_rows);
}

void time_sampler(std::span<const Queue> queues, float deviation) {
  Arena arena;
  const WorkspaceShape shape = {.config = {.vocabulary_size = vocabulary_size}, .token_count = 248077};
  Sampler sampler(shape);
  SampleCall call = {.logits = random_product(arena, vocabulary_size, max_decode_rows, false, 2 * deviation),
                     .group_count = vocabulary_size / group_size,
                     .scratch = arena.zeros(sampling_scratch_bytes(shape))};
  call.logits.part_count = 1;
  call.logits.square_sums = nullptr;
  const auto report = [&](const char* name, const Draw& draw, int rows = 1) {
    const std::vector<Draw> draws(rows, draw);
    std::printf("logits +-%.0f, %-21s", deviation, name);
    for (const Queue& queue : queues) {
      std::printf(" %8.2f", time_between_stand_ins(queue, 8, [&](int) { sampler.sample(queue, call, draws); }));
    }
    const auto start = std::chrono::steady_clock::now();
    sampler.sample(queues.front(), call, draws);
    const std::chrono::duration<double, std::micro> host = std::chrono::steady_clock::now() - start;
    check(cudaDeviceSynchronize(), "sampling");
    std::printf("   host %.1f\n", host.count());
  };
  const std::vector<uint32_t> mask(vocabulary_size / 32, 0x55555555);
  std::vector<Adjustment> adjustments;
  for (Token i = 0; i < 490; ++i) adjustments.push_back({.token = i * i, .bias = -1.5F});
  report("top-k 20, top-p", {.temperature = 1, .top_k = 20, .top_p = 0.95F});
  report("the same, 5 rows", {.temperature = 1, .top_k = 20, .top_p = 0.95F}, 5);
  report("the same, 64 rows", {.temperature = 1, .top_k = 20, .top_p = 0.95F}, max_decode_rows);
  report("with penalties", {.temperature = 1, .top_k = 20, .top_p = 0.95F, .adjustments = adjustments});
  report("the same, 16 rows", {.temperature = 1, .top_k = 20, .top_p = 0.95F, .adjustments = adjustments}, 16);
  report("with a mask", {.temperature = 1, .top_k = 20, .top_p = 0.95F, .mask = mask});
  report("with 20 top tokens", {.temperature = 1, .top_k = 20, .top_p = 0.95F, .top_token_count = max_top_tokens});
  report("greedy", {});
  report("no cut", {.temperature = 1});
  report("top-p alone", {.temperature = 1, .top_p = 0.95F});
  report("min-p alone", {.temperature = 1, .min_p = 0.05F});
  report("min-p, XTC", {.temperature = 1, .min_p = 0.05F, .xtc_threshold = 0.1F});
  report("top-k 100, top-p", {.temperature = 1, .top_k = 100, .top_p = 0.95F});
  report("top-k 1,000, top-p", {.temperature = 1, .top_k = 1000, .top_p = 0.95F});
}

}  // namespace
}  // namespace pergola::cuda::timing

int main() {
  using namespace pergola::cuda::timing;
  const std::array queues = {open_queue(true), open_queue(false)};
  std::printf("Microseconds added between matrix kernels, with dependent launch and without.\n");
  time_delta(queues, "9B", 32);
  time_delta(queues, "27B", 48);
  time_sampler(queues, 1);
  time_sampler(queues, 4);
}
