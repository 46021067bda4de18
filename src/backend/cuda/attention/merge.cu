#include "backend/cuda/attention/work.cuh"

// The last kernel of a decode step's attention: it attends to each row's recent keys, adds the splits' partial results
// in a fixed order, and writes the operand.
namespace pergola::cuda {
namespace {

constexpr int gathering_warps = recent_keys / 2;
constexpr int merge_threads = 32 * (gathering_warps + span_width / group_size);

// What each gathering warp hands to the writing ones.
struct Gathered {
  float sums[gathering_warps][span_width];
  float2 peak_and_weight[gathering_warps][span_width / slab_width];
};

// The row of the run that stands at this depth on the path to `row`.
__device__ __forceinline__ int ancestor(const DeviceRow& row, int depth) {
  uint32_t ancestors = row.ancestors;
#pragma unroll 1
  for (; depth > 0; --depth) ancestors &= ancestors - 1;
  return __ffs(ancestors) - 1;
}

struct Octet {
  float4 low = {}, high = {};

  Octet() = default;
  __device__ __forceinline__ explicit Octet(uint4 halves)
      : low(unpack_halves({halves.x, halves.y})), high(unpack_halves({halves.z, halves.w})) {}
};

// A running softmax over an octet of values.
struct WeightedSum {
  Octet sums;
  float peak = lowest_score;
  float weight = 0;

  __device__ __forceinline__ void add(float score, const Octet& values) {
    const float next = fmaxf(peak, score);
    const float shrink = power_of_two(peak - next);
    const float share = power_of_two(score - next);
    peak = next;
    weight = weight * shrink + share;
    sums.low = sums.low * shrink + values.low * share;
    sums.high = sums.high * shrink + values.high * share;
  }
};

// A warp takes two of the recent keys and its share of the splits, each of which counts as one more key. Lanes hold
// octets.
__device__ __forceinline__ void gather(const AttentionWork& work, Gathered& gathered) {
  const DeviceRow row = work.step.rows[blockIdx.y];
  const DeviceRun& run = work.step.runs[row.run];
  const int lane = lane_index();
  const int column = min(static_cast<int>(blockIdx.x) * span_width + lane * 8, work.query_width() - 8);
  const int head = column >> work.head_shift;
  const int dimension = column & (work.head_size() - 1);
  const int kv_octet = ((head / work.group << work.head_shift) + dimension) / 8;
  const int vector = blockIdx.y * work.layer.config.head_count + head;
  const int key_count = older_keys(run.length + row.depth);
  const int split_count = min(divide_up(max(key_count, 0), chunk_tokens), work.split_count);
  const int position = key_count + 2 * warp_index();

  // Committed tokens are decoded while the kernels before this one run. The step's own come ready from `prepare`.
  uint4 keys[2];
  uint4 values[2];
  int new_rows[2];
  StoredOctet stored[2][2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int depth = position + i - run.length;
    new_rows[i] = depth >= 0 ? run.first_row + ancestor(row, depth) : -1;
    if (depth >= 0 || position + i < 0) continue;
    const int32_t* pages = pages_of(work.step, run.slot);
    stored[i][0] = OctetPlace(work.key_cache, work.head_size(), pages, position + i, kv_octet).load();
    stored[i][1] = OctetPlace(work.value_cache, work.head_size(), pages, position + i, kv_octet).load();
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    keys[i] = decode_octet(stored[i][0], work.key_cache.bits);
    values[i] = decode_octet(stored[i][1], work.value_cache.bits);
  }
  const __half* query = work.scaled_queries + (static_cast<size_t>(vector) << work.head_shift) +
                        dimension / slab_width * slab_width + lane % 8;
  const __half* partial = work.partials + work.partial_offset(vector, 0) + dimension;
  const float* log_sums = work.log_sums + vector * work.split_count;
  constexpr int batch = 5;
  uint4 partials[batch];
  float scores[batch];
  const auto load_batch = [&](int first) {
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int split = first + i * gathering_warps;
      if (split >= split_count) break;
      partials[i] = *reinterpret_cast<const uint4*>(partial + (split << work.head_shift));
      scores[i] = log_sums[split];
    }
  };

  await_inputs();
  __half members[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) members[i] = query[i * 8];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (new_rows[i] < 0) continue;
    keys[i] = work.new_octet(Side::keys, new_rows[i], kv_octet);
    values[i] = work.new_octet(Side::values, new_rows[i], kv_octet);
  }
  load_batch(warp_index());

  WeightedSum total;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Octet key(keys[i]);
    float score = dot(key.low, {members[0], members[1], members[2], members[3]}) +
                  dot(key.high, {members[4], members[5], members[6], members[7]});
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const float other = __shfl_xor_sync(whole_warp, score, distance);
      if (distance * 8 < work.head_size()) score += other;
    }
    total.add(position + i >= 0 ? score : -INFINITY, Octet(values[i]));
  }
  for (int first = warp_index(); first < split_count; load_batch(first += batch * gathering_warps)) {
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (first + i * gathering_warps >= split_count) break;
      total.add(scores[i], Octet(partials[i]));
    }
  }
  const auto& [low, high] = total.sums;
  const float sums[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) gathered.sums[warp_index()][lane / 8 * slab_width + i * 8 + lane % 8] = sums[i];
  if (lane % 8 == 0) gathered.peak_and_weight[warp_index()][lane / 8] = {total.peak, total.weight};
}

// For the warps of a block that reach it by different paths.
__device__ __forceinline__ void meet_in_merge() { asm volatile("barrier.sync 1, %0;" ::"n"(merge_threads) : "memory"); }

// A block makes one span of one row's operand.
__global__ __maxnreg__(80) void merge_kernel(const __grid_constant__ AttentionWork work) {
  release_dependents();
  __shared__ alignas(16) Gathered gathered;
  if (uniform_warp_index() < gathering_warps) {
    gather(work, gathered);
    meet_in_merge();
    return;
  }
  const int own = (threadIdx.x - 32 * gathering_warps) * 4;
  const int group = (blockIdx.x * span_width + own) / group_size;
  const int last_group = (work.query_width() - 1) / group_size;
  const OutputWriter writer(work, min(group, last_group));
  await_inputs();
  const float4 gate = writer.gate(blockIdx.y);
  meet_in_merge();
  if (group > last_group) return;
  float peak = lowest_score;
#pragma unroll
  for (const auto& entries : gathered.peak_and_weight) peak = fmaxf(peak, entries[own / slab_width].x);
  float4 sums = {};
  float weight = 0;
#pragma unroll
  for (int warp = 0; warp < gathering_warps; ++warp) {
    const float2 entry = gathered.peak_and_weight[warp][own / slab_width];
    const float share = power_of_two(entry.x - peak);
    weight += share * entry.y;
    sums = sums + *reinterpret_cast<const float4*>(&gathered.sums[warp][own]) * share;
  }
  writer.write(blockIdx.y, sums * inverse_sum(weight), gate);
}

}  // namespace

void merge_splits(const Queue& queue, const AttentionWork& work) {
  launch(queue, merge_kernel, {dim3(divide_up(work.query_width(), span_width), work.step.row_count), merge_threads},
         work);
}

}  // namespace pergola::cuda
