#pragma once

#include "backend/cuda/attention/attention.cuh"
#include "backend/cuda/attention/cache.cuh"
#include "core/numeric.h"

// What the stages of one `attend` share. `prepare` fills the cache and leaves the queries; then each *split* of the
// keys gives a partial result per query, and a last kernel merges those and writes the operand. All of it happens in
// the rotated basis of a quantized cache, and with scores in powers of two.
namespace pergola::cuda {

// Kernels that treat all heads as one long vector take this much of it at a time: an octet for each lane of a warp.
inline constexpr int span_width = 256;

// The running maximum before any key. It is finite so that differences from it are numbers.
inline constexpr float lowest_score = -1e30F;

// In a decode step a row's newest keys, which may be its ancestors in a tree, are always left to the merge.
inline constexpr int recent_keys = max_tree_rows;

// How many keys the splits cover for the token at `position`. All of them are committed.
constexpr int older_keys(int position) { return position + 1 - recent_keys; }

struct AttentionWork : AttentionCall {
  CacheSide key_cache, value_cache;
  int group = 0;                  // Query heads for each KV head.
  uint32_t group_reciprocal = 0;  // 2^31 / group, rounded up.
  int head_shift = 0;             // log2(head_size)
  int split_count = 1;
  __half* scaled_queries = nullptr;  // [row][head][dimension]
  uint4* new_tokens = nullptr;       // A decode step's rows as the cache will give them back.
  __half* partials = nullptr;        // [row][head][split][octet][8], each already divided by its sum of weights.
  float* log_sums = nullptr;         // [row][head][split]: log2 of that sum.

  constexpr int head_size() const { return layer.config.head_size; }
  constexpr int slab_count() const { return head_size() / slab_width; }
  constexpr int query_width() const { return layer.config.head_count * head_size(); }
  constexpr int kv_width() const { return layer.config.kv_head_count * head_size(); }

  // A KV head's queries are numbered row * group + member.
  constexpr int row_of(unsigned query) const { return static_cast<int>(uint64_t{query} * group_reciprocal >> 31); }

  // row * head_count + head
  constexpr int vector_of(int kv_head, int query) const {
    return row_of(query) * (layer.config.head_count - group) + kv_head * group + query;
  }

  constexpr size_t partial_offset(int vector, int split) const {
    return (static_cast<size_t>(vector) * split_count + split) << head_shift;
  }

  constexpr uint4& new_octet(Side side, int row, int octet) const {
    return new_tokens[(2 * row + static_cast<int>(side)) * (kv_width() / 8) + octet];
  }

  // Where a group of the queries lies in their product. Its gates lie a head further on.
  constexpr int product_group(int query_group) const {
    return layer.config.gated ? query_group + (query_group & -(head_size() / group_size)) : query_group;
  }
};

void prepare(const Queue& queue, const AttentionWork& work);
// A decode step's other two stages. The first returns how many splits it made.
int attend_splits(const Queue& queue, AttentionWork work);
void merge_splits(const Queue& queue, const AttentionWork& work);
void attend_prefill(const Queue& queue, AttentionWork work, const AttentionScratch& scratch);

__device__ __forceinline__ const int32_t* pages_of(const StepView& step, int slot) {
  return step.page_table + slot * step.pages_per_slot;
}

__device__ __forceinline__ float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// A query that saw no key leaves zeros, of no weight.
__device__ __forceinline__ float inverse_sum(float sum) { return sum > 0 ? __fdividef(1, sum) : 0; }
__device__ __forceinline__ float log_sum(float peak, float sum) {
  return sum > 0 ? __fadd_rn(peak, __log2f(sum)) : lowest_score;
}

// Copies queries to swizzled lines in shared memory, [tile][slab][query of the tile]. The rest of the last tile holds
// anything, which stays in the results that nobody reads.
template <int threads, int slabs, int tile_queries>
__device__ __forceinline__ void copy_queries(uint32_t destination, const AttentionWork& work, int kv_head, int first,
                                             int count) {
  const unsigned piece = threadIdx.x % 8;
#pragma unroll 1
  for (unsigned query = threadIdx.x / 8; query < count; query += threads / 8) {
    const size_t vector = work.vector_of(kv_head, first + query);
    const __half* source = work.scaled_queries + vector * slabs * slab_width + piece * 8;
    const unsigned line = query / tile_queries * slabs * tile_queries + query % tile_queries;
#pragma unroll
    for (int slab = 0; slab < slabs; ++slab) {
      copy_async(destination + (line + slab * tile_queries) * line_bytes + ((piece ^ query % 8) << 4),
                 source + slab * slab_width);
    }
  }
}

// A warp's last steps for one group of the merged result. Construct it before await_inputs.
class OutputWriter {
 public:
  __device__ __forceinline__ OutputWriter(const AttentionWork& work, int group)
      : work_(work),
        gates_(work.queries, work.layer.config.gated ? work.product_group(group) + work.head_size() / group_size : 0),
        operand_(work.output, group),
        inside_(group * group_size + lane_index() * 4 < work.query_width()) {}

  __device__ __forceinline__ float4 gate(int row) const {
    if (!work_.layer.config.gated) return {1, 1, 1, 1};
    const float4 gates = gates_.read(row);
    return {sigmoid(gates.x), sigmoid(gates.y), sigmoid(gates.z), sigmoid(gates.w)};
  }

  __device__ __forceinline__ void write(int row, float4 values, float4 gate) const {
    if (work_.value_cache.bits != 16) values = hadamard<32>(values);
    operand_.write(row, inside_ ? values * gate : float4{});
  }

 private:
  const AttentionWork& work_;
  ProductReader gates_;
  OperandWriter operand_;
  bool inside_;
};

}  // namespace pergola::cuda
