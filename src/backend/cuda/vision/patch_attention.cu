// Attention among all the patches of a picture. A head of 72 is four MMA steps of 16 and one of 8, so nothing is
// padded.
#include "backend/cuda/attention/flash.cuh"
#include "backend/cuda/vision/kernels.cuh"

namespace pergola::cuda {
namespace {

// A warp has two tiles of 16 queries, which halves its reads of shared memory.
constexpr int tile_count = 2;
constexpr int warp_count = 4;
constexpr int thread_count = 32 * warp_count;
constexpr int block_queries = warp_count * tile_count * 16;
constexpr int pitch_bytes = tower_head_pitch * sizeof(__half);
constexpr int side_bytes = tower_key_chunk * pitch_bytes;
constexpr int stage_count = 2;

struct AttentionJob {
  PatchRange range;
  TowerHeads heads;
};

// sums (16 x 8) += a (16 x 8) times b (8 x 8).
__device__ __forceinline__ void mma_short(float (&sums)[4], const uint32_t (&a)[4], uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(b));
}

template <int head_size>
class WarpAttention {
 public:
  // `rows` is this head's part of the first query. Later ones than `last` repeat it.
  __device__ __forceinline__ WarpAttention(__half* rows, int width, int last)
      : rows_(rows), width_(width), last_(last) {
#pragma unroll
    for (int i = 0; i < tile_count * 2 * octets; ++i) {
      const int row = i / octets;
      const int octet = i % octets;
      queries_[row / 2][octet / 2][octet % 2 * 2 + row % 2] = *pair(min(query(row), last), octet);
    }
#pragma unroll
    for (float& peak : peaks_) peak = -1e30F;
  }

  // One chunk in shared memory, of which the first `key_count` keys exist.
  __device__ __forceinline__ void take(uint32_t keys, uint32_t values, int key_count) {
    FlashTile scores[tile_count] = {};
    score(keys, scores);
    if (key_count < tower_key_chunk) {
#pragma unroll
      for (int i = 0; i < tile_count * 32; ++i) {
        if (i / 4 % 8 * 8 + lane_index() % 4 * 2 + i % 2 >= key_count) scores[i / 32][i / 4 % 8][i % 4] = -INFINITY;
      }
    }
    weigh(scores);
    Fragment weights[tile_count][strip_count];
#pragma unroll
    for (int tile = 0; tile < tile_count; ++tile) pack_weights(scores[tile], weights[tile]);
    add_values(values, weights);
  }

  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int row = 0; row < 2 * tile_count; ++row) {
      const float inverse = __fdividef(1, warp_sum<4>(totals_[row]));
      if (query(row) > last_) continue;
#pragma unroll
      for (int octet = 0; octet < octets; ++octet) {
        const float* sums = sums_[row / 2][octet] + row % 2 * 2;
        *pair(query(row), octet) = pack_halves(sums[0] * inverse, sums[1] * inverse);
      }
    }
  }

 private:
  static constexpr int octets = head_size / 8;

  static __device__ __forceinline__ int query(int row) {
    return warp_index() * tile_count * 16 + row * 8 + lane_index() / 4;
  }

  __device__ __forceinline__ uint32_t* pair(int index, int octet) const {
    return reinterpret_cast<uint32_t*>(rows_ + index * width_ + octet * 8 + lane_index() % 4 * 2);
  }

  __device__ __forceinline__ void score(uint32_t keys, FlashTile (&scores)[tile_count]) const {
    const int lane = lane_index();
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int step = i / 4;
      const int strip = i % 4;
      load_matrices(words,
                    keys + (strip * 16 + lane / 16 * 8 + lane % 8) * pitch_bytes + step * 32 + lane / 8 % 2 * 16);
#pragma unroll
      for (int j = 0; j < 2 * tile_count; ++j) {
        mma_half(scores[j / 2][2 * strip + j % 2], queries_[j / 2][step], words[j % 2 * 2], words[j % 2 * 2 + 1]);
      }
    }
    if constexpr (octets > 8) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load_matrices(words, keys + (half * 32 + lane) * pitch_bytes + 128);
#pragma unroll
        for (int j = 0; j < 4 * tile_count; ++j) {
          mma_short(scores[j / 4][4 * half + j % 4], queries_[j / 4][4], words[j % 4]);
        }
      }
    }
  }

  // Weights of up to 2^8 do no harm, so a peak seldom has to rise, and only then do the lanes of a row confer.
  __device__ __forceinline__ void weigh(FlashTile (&scores)[tile_count]) {
    float peaks[2 * tile_count];
    bool rises = false;
#pragma unroll
    for (int row = 0; row < 2 * tile_count; ++row) {
      peaks[row] = peaks_[row];
#pragma unroll
      for (int i = 0; i < 16; ++i) peaks[row] = fmaxf(peaks[row], scores[row / 2][i / 2][row % 2 * 2 + i % 2]);
      rises |= peaks[row] > peaks_[row] + 8;
    }
    if (__any_sync(whole_warp, rises)) {
#pragma unroll
      for (int row = 0; row < 2 * tile_count; ++row) {
        float peak = fmaxf(peaks[row], __shfl_xor_sync(whole_warp, peaks[row], 1));
        peak = fmaxf(peak, __shfl_xor_sync(whole_warp, peak, 2));
        const float shrink = power_of_two(peaks_[row] - peak);
        peaks_[row] = peak;
        totals_[row] *= shrink;
#pragma unroll
        for (int i = 0; i < 2 * octets; ++i) sums_[row / 2][i / 2][row % 2 * 2 + i % 2] *= shrink;
      }
    }
#pragma unroll
    for (int i = 0; i < tile_count * 32; ++i) {
      const int row = i / 32 * 2 + i / 2 % 2;
      float& score = scores[i / 32][i / 4 % 8][i % 4];
      score = power_of_two(score - peaks_[row]);
      totals_[row] += score;
    }
  }

  __device__ __forceinline__ void add_values(uint32_t values, const Fragment (&weights)[tile_count][strip_count]) {
    const int lane = lane_index();
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int strip = i / 4;
      const int step = i % 4;
      load_matrices_transposed(words, values + (strip * 16 + lane % 16) * pitch_bytes + step * 32 + lane / 16 * 16);
#pragma unroll
      for (int j = 0; j < 2 * tile_count; ++j) {
        mma_half(sums_[j / 2][2 * step + j % 2], weights[j / 2][strip], words[j % 2 * 2], words[j % 2 * 2 + 1]);
      }
      if constexpr (octets > 8) {
        if (i % 8 != 3) continue;
        // The last octet, of this strip and the next.
        load_matrices_transposed(words, values + (strip * 16 + lane) * pitch_bytes + 128);
#pragma unroll
        for (int j = 0; j < 2 * tile_count; ++j) {
          const int next = j / tile_count;
          mma_half(sums_[j % tile_count][8], weights[j % tile_count][strip + next], words[2 * next],
                   words[2 * next + 1]);
        }
      }
    }
  }

  __half* rows_;
  int width_;
  int last_;
  uint32_t queries_[tile_count][divide_up(octets, 2)][4];
  float sums_[tile_count][octets][4] = {};
  float peaks_[2 * tile_count];
  float totals_[2 * tile_count] = {};  // Of this lane's keys.
};

template <int head_size>
__global__ void __launch_bounds__(thread_count, 2) patch_attention_kernel(const __grid_constant__ AttentionJob job) {
  extern __shared__ __align__(128) std::byte shared[];
  release_dependents();
  const PatchRange& range = job.range;
  const int patch_count = range.grid.count();
  const size_t head_offset = static_cast<size_t>(blockIdx.y) * job.heads.padded_patches * tower_head_pitch;
  const auto stage = [&](int chunk) { return shared_address(shared) + chunk % stage_count * 2 * side_bytes; };
  const auto fetch = [&](int chunk) {
    if (chunk * tower_key_chunk >= patch_count) return;
    // Half of the threads copy keys, and half values.
    const int side = threadIdx.x / (thread_count / 2);
    const int first = threadIdx.x % (thread_count / 2) * 16;
    const auto* source =
        reinterpret_cast<const std::byte*>((side == 0 ? job.heads.keys : job.heads.values) + head_offset);
#pragma unroll
    for (int byte = 0; byte < side_bytes; byte += thread_count / 2 * 16) {
      copy_async(stage(chunk) + side * side_bytes + first + byte, source + chunk * side_bytes + first + byte);
    }
    commit_copies();
  };
  await_inputs();
  fetch(0);

  const int first_query = blockIdx.x * block_queries;
  WarpAttention<head_size> attention(
      job.heads.queries + static_cast<size_t>(range.first + first_query) * range.width + blockIdx.y * head_size,
      range.width, range.count - first_query - 1);
  for (int chunk = 0; chunk * tower_key_chunk < patch_count; ++chunk) {
    await_copies<0>();
    __syncthreads();
    fetch(chunk + 1);
    attention.take(stage(chunk), stage(chunk) + side_bytes, patch_count - chunk * tower_key_chunk);
  }
  attention.store();
}

}  // namespace

void attend_patches(const Queue& queue, const PatchRange& range, const TowerHeads& heads) {
  launch(queue, heads.head_size == 64 ? patch_attention_kernel<64> : patch_attention_kernel<72>,
         {dim3(divide_up(range.count, block_queries), heads.head_count), thread_count, stage_count * 2 * side_bytes},
         AttentionJob{range, heads});
}

}  // namespace pergola::cuda
