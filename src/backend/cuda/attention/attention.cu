#include "backend/cuda/attention/attention.cuh"

#include <bit>

#include "backend/cuda/attention/work.cuh"

namespace pergola::cuda {
namespace {

constexpr int settle_threads = 32 * max_tree_rows;

struct SettleParameters {
  StepView step;
  CacheSide sides[2];
  int head_size;
  int kv_width;
  size_t layer_stride;
};

// A block moves one span of one layer's keys or values for one run, with a warp for each token of the path.
__global__ __launch_bounds__(settle_threads) void settle_kernel(const __grid_constant__ SettleParameters parameters) {
  const DeviceRun& run = parameters.step.runs[blockIdx.z];
  const int count = run.accepted_count;
  await_inputs();
  // Rows rise along a path, so it is in place if its last row is.
  if (count == 0 || run.accepted[count - 1] == count - 1) return;
  CacheSide cache = parameters.sides[blockIdx.x % 2];
  cache.pages.base += blockIdx.y * parameters.layer_stride;
  const int32_t* pages = pages_of(parameters.step, run.slot);
  const int octet = blockIdx.x / 2 * 32 + lane_index();
  const int depth = warp_index();
  const int start = run.length - count;
  const bool moves = depth < count && run.accepted[depth] != depth && octet * 8 < parameters.kv_width;
  StoredOctet stored;
  if (moves) stored = OctetPlace(cache, parameters.head_size, pages, start + run.accepted[depth], octet).load();
  __syncthreads();
  if (moves) OctetPlace(cache, parameters.head_size, pages, start + depth, octet).store(stored);
}

}  // namespace

void attend(const Queue& queue, const AttentionCall& call) {
  const AttentionConfig& config = call.layer.config;
  const AttentionScratch scratch(config, call.layer.format, call.context, call.step.kind, call.step.row_count);
  AttentionWork work = {call};
  work.key_cache = cache_side(call.layer, Side::keys);
  work.value_cache = cache_side(call.layer, Side::values);
  work.group = config.head_count / config.kv_head_count;
  work.group_reciprocal = divide_up(1U << 31, static_cast<unsigned>(work.group));
  work.head_shift = std::countr_zero(static_cast<unsigned>(config.head_size));
  work.scaled_queries = reinterpret_cast<__half*>(call.scratch + scratch.queries);
  work.new_tokens = reinterpret_cast<uint4*>(call.scratch + scratch.new_tokens);
  work.partials = reinterpret_cast<__half*>(call.scratch + scratch.partials);
  work.log_sums = reinterpret_cast<float*>(call.scratch + scratch.log_sums);

  prepare(queue, work);
  if (call.output.values == nullptr) return;
  if (call.step.kind == StepKind::decode) {
    work.split_count = attend_splits(queue, work);
    merge_splits(queue, work);
  } else {
    attend_prefill(queue, work, scratch);
  }
}

void settle_pages(const Queue& queue, const StepView& step, const AttentionLayer& first, int layer_count) {
  if (step.run_count == 0 || layer_count == 0) return;
  const int kv_width = first.config.kv_head_count * first.config.head_size;
  launch(queue, settle_kernel, {dim3(2 * divide_up(kv_width, span_width), layer_count, step.run_count), settle_threads},
         {step,
          {cache_side(first, Side::keys), cache_side(first, Side::values)},
          first.config.head_size,
          kv_width,
          kv_page_bytes(first.config, first.format)});
}

}  // namespace pergola::cuda
