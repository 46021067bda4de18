#pragma once

#include "backend/cuda/attention/work.cuh"

// What the prefill's two attention kernels share. In both, a warp holds 16 queries of one KV head as the rows of its
// MMA tiles, and blocks are (KV head and split, queries from the last down): the longest come first.
namespace pergola::cuda {

// Keys or values in half precision: the cache itself, or the piece of it that was expanded.
struct HalfSource {
  CacheSide cache;
  bool expanded = false;
};

// One pass over a piece of the keys. Each but the first continues from the partial results.
struct FlashParameters {
  AttentionWork work;
  HalfSource keys, values;
  int first_token = 0;
  int end_token = 0;
};

inline constexpr int warp_group_queries = 128;
void launch_warp_group_flash(const Queue& queue, dim3 blocks, const FlashParameters& parameters);

class FlashBlock {
 public:
  __device__ __forceinline__ FlashBlock(const FlashParameters& parameters, int capacity) : parameters_(parameters) {
    const AttentionWork& work = parameters.work;
    pages_ = pages_of(work.step, work.step.runs[0].slot);
    kv_head = blockIdx.x / work.split_count;
    split = blockIdx.x % work.split_count;
    first_query = (gridDim.y - 1 - blockIdx.y) * capacity;
    last_query = min(first_query + capacity, work.step.row_count * work.group) - 1;
    const int end = min(position(last_query) + 1, parameters.end_token);
    chunk_count = divide_up(max(end - first_token(0), 0), work.split_count * chunk_tokens);
  }

  __device__ __forceinline__ int query_count() const { return last_query - first_query + 1; }
  __device__ __forceinline__ bool continues() const { return parameters_.first_token > 0; }

  __device__ __forceinline__ int position(int query) const {
    return parameters_.work.step.prefill_length + parameters_.work.row_of(query);
  }

  __device__ __forceinline__ int first_token(int index) const {
    return parameters_.first_token + (split + index * parameters_.work.split_count) * chunk_tokens;
  }

  __device__ __forceinline__ const std::byte* chunk(const HalfSource& source, int index) const {
    const int token = first_token(index);
    const int page = source.expanded ? (token - parameters_.first_token) / page_tokens : pages_[token / page_tokens];
    return source.cache.chunk(page, kv_head, token);
  }

  int kv_head;
  int split;
  int first_query;
  int last_query;
  int chunk_count;

 private:
  const FlashParameters& parameters_;
  const int32_t* pages_;
};

// 16 queries by 64 keys or dimensions. A lane has columns 8i + 2 * (lane % 4) and the next, of two rows.
using FlashTile = float[8][4];

// A warp's running softmax, and the weighted sums of the values.
template <int slabs>
class FlashSums {
 public:
  __device__ __forceinline__ FlashSums(const AttentionWork& work, const FlashBlock& block) {
    first_position_ = block.position(block.first_query + warp_index() * 16);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = min(own_query(block, row), block.last_query);
      positions_[row] = block.position(query);
      const int vector = work.vector_of(block.kv_head, query);
      const bool continues = block.continues() && own_query(block, row) == query;
      peaks_[row] = continues ? work.log_sums[vector * work.split_count + block.split] : lowest_score;
      weights_[row] = continues ? 0.25F : 0;
#pragma unroll
      for (int i = 0; i < 2 * slabs; ++i) {
        const uint4 octet = continues ? *partial(work, block, vector, i) : uint4{};
        const uint32_t pairs[] = {octet.x, octet.y, octet.z, octet.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          sums[i / 2][2 * j][2 * row + i % 2] = __low2float(as_halves(pairs[j]));
          sums[i / 2][2 * j + 1][2 * row + i % 2] = __high2float(as_halves(pairs[j]));
        }
      }
    }
  }

  // Turns a chunk's scores into weights. `shrink` must follow before they are added to the sums.
  __device__ __forceinline__ void weigh(FlashTile& scores, int first_token) {
    if (first_token + chunk_tokens - 1 > first_position_) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int last = positions_[i / 2 % 2] - first_token - lane_index() % 4 * 2;
        if (i / 4 * 8 + i % 2 > last) scores[i / 4][i % 4] = -INFINITY;
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float peak = -INFINITY;
#pragma unroll
      for (int i = 0; i < 8; ++i) peak = fmaxf(peak, fmaxf(scores[i][2 * row], scores[i][2 * row + 1]));
      peak = fmaxf(peak, __shfl_xor_sync(whole_warp, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(whole_warp, peak, 2));
      // Weights of up to 2^8 do no harm, and the sums then seldom have to shrink.
      const bool rises = peak > peaks_[row] + 8;
      shrinks_[row] = rises ? power_of_two(peaks_[row] - peak) : 1;
      if (rises) peaks_[row] = peak;
      weights_[row] *= shrinks_[row];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        scores[i][2 * row] = power_of_two(scores[i][2 * row] - peaks_[row]);
        scores[i][2 * row + 1] = power_of_two(scores[i][2 * row + 1] - peaks_[row]);
        weights_[row] += scores[i][2 * row] + scores[i][2 * row + 1];
      }
    }
  }

  __device__ __forceinline__ void shrink() {
    if (!__any_sync(whole_warp, shrinks_[0] != 1 || shrinks_[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < slabs * 32; ++i) sums[i / 32][i / 4 % 8][i % 4] *= shrinks_[i / 2 % 2];
  }

  __device__ __forceinline__ void store(const AttentionWork& work, const FlashBlock& block) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float weight = warp_sum<4>(weights_[row]);
      if (own_query(block, row) > block.last_query) continue;
      const int vector = work.vector_of(block.kv_head, own_query(block, row));
      if (lane_index() % 4 == 0) work.log_sums[vector * work.split_count + block.split] = log_sum(peaks_[row], weight);
      const float inverse = inverse_sum(weight);
#pragma unroll
      for (int i = 0; i < 2 * slabs; ++i) {
        const auto pair = [&](int j) {
          return pack_halves(sums[i / 2][2 * j][2 * row + i % 2] * inverse,
                             sums[i / 2][2 * j + 1][2 * row + i % 2] * inverse);
        };
        *partial(work, block, vector, i) = {pair(0), pair(1), pair(2), pair(3)};
      }
    }
  }

  FlashTile sums[slabs];

 private:
  static __device__ __forceinline__ int own_query(const FlashBlock& block, int row) {
    return block.first_query + warp_index() * 16 + row * 8 + lane_index() / 4;
  }

  // A lane has two neighbouring octets of each slab.
  static __device__ __forceinline__ uint4* partial(const AttentionWork& work, const FlashBlock& block, int vector,
                                                   int i) {
    return reinterpret_cast<uint4*>(work.partials + work.partial_offset(vector, block.split)) + i / 2 * 8 +
           lane_index() % 4 * 2 + i % 2;
  }

  int first_position_;
  int positions_[2];
  float peaks_[2];
  float weights_[2];  // Of this lane's keys.
  float shrinks_[2];
};

// The weights as the left operands of four MMAs of 16 keys.
__device__ __forceinline__ void pack_weights(const FlashTile& weights, Fragment (&fragments)[strip_count]) {
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    fragments[i / 4][i % 4] = pack_halves(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
  }
}

}  // namespace pergola::cuda
