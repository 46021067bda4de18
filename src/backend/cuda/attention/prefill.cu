#include <algorithm>

#include "backend/cuda/attention/flash.cuh"

namespace pergola::cuda {
namespace {

// Expand --------------------------------------------------------------------------------------------------------------

__device__ __forceinline__ uint32_t transposed(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// Blocks are (slab of any head, chunk of the piece, side), with a warp for each strip.
__global__ __launch_bounds__(32 * strip_count) void expand_kernel(const __grid_constant__ FlashParameters parameters) {
  release_dependents();
  __shared__ uint4 lines[strip_count][strip_tokens * line_bytes / 16];
  const AttentionWork& work = parameters.work;
  const bool is_key = blockIdx.z == 0;
  const CacheSide& cache = is_key ? work.key_cache : work.value_cache;
  const HalfSource& target = is_key ? parameters.keys : parameters.values;
  const int head = blockIdx.x / work.slab_count();
  const int slab = blockIdx.x % work.slab_count();
  const int offset = blockIdx.y * chunk_tokens;
  const int page = pages_of(work.step, work.step.runs[0].slot)[(parameters.first_token + offset) / page_tokens];
  const std::byte* source = cache.chunk(page, head, offset) + slab * slab_bytes(cache.bits);
  await_inputs();
  if (!target.expanded) return;

  const int lane = lane_index();
  auto& strip = lines[warp_index()];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Patch patch;
    if (is_key) {
      unpack_patch<Side::keys>(source, warp_index(), half, cache.bits, patch);
    } else {
      Patch turned;
      unpack_patch<Side::values>(source, warp_index(), half, cache.bits, turned);
#pragma unroll
      for (int i = 0; i < 8; ++i) patch[i / 4][i % 4] = transposed(turned[i / 4][i % 2 * 2 + i / 2 % 2]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint4& piece = strip[(i % 2 * 8 + lane / 4) * 8 + ((half * 4 + i / 2) ^ lane / 4)];
      reinterpret_cast<uint32_t*>(&piece)[lane % 4] = patch[i / 4][i % 4];
    }
  }
  __syncwarp();
  std::byte* destination = target.cache.chunk(offset / page_tokens, head, offset) + slab * slab_bytes(16);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    reinterpret_cast<uint4*>(destination + warp_index() * sizeof(strip))[i * 32 + lane] = strip[i * 32 + lane];
  }
}

// Attend --------------------------------------------------------------------------------------------------------------

constexpr int flash_queries = 64;
constexpr int flash_threads = flash_queries * 2;

// Shared memory holds the queries, one chunk of keys and one of values. Each loads while the other is in use.
template <int slabs>
__global__ __launch_bounds__(flash_threads) void flash_kernel(const __grid_constant__ FlashParameters parameters) {
  release_dependents();
  extern __shared__ __align__(128) std::byte flash_memory[];
  constexpr int tile_bytes = slabs * slab_bytes(16);
  const uint32_t queries = shared_address(flash_memory);
  const uint32_t keys = queries + tile_bytes;
  const uint32_t values = keys + tile_bytes;
  const AttentionWork& work = parameters.work;
  const FlashBlock block(parameters, flash_queries);
  await_inputs();
  if (block.chunk_count == 0 && block.continues()) return;
  if (block.chunk_count > 0) {
    copy_queries<flash_threads, slabs, flash_queries>(queries, work, block.kv_head, block.first_query,
                                                      block.query_count());
    copy_chunk<flash_threads, tile_bytes>(keys, block.chunk(parameters.keys, 0));
    commit_copies();
  }
  FlashSums<slabs> state(work, block);

  for (int index = 0; index < block.chunk_count; ++index) {
    const std::byte* next_values = block.chunk(parameters.values, index);
    const std::byte* next_keys = block.chunk(parameters.keys, min(index + 1, block.chunk_count - 1));
    await_copies<0>();
    __syncthreads();
    copy_chunk<flash_threads, tile_bytes>(values, next_values);
    commit_copies();
    FlashTile scores = {};
#pragma unroll
    for (int i = 0; i < 4 * slabs; ++i) {
      Fragment query;
      load_fragment<Side::keys>(queries + i / 4 * slab_bytes(16), warp_index(), i % 4, query);
#pragma unroll
      for (int strip = 0; strip < strip_count; ++strip) {
        Fragment key;
        load_fragment<Side::keys, Operand::right>(keys + i / 4 * slab_bytes(16), strip, i % 4, key);
        mma_half(scores[2 * strip], query, key[0], key[1]);
        mma_half(scores[2 * strip + 1], query, key[2], key[3]);
      }
    }
    await_copies<0>();
    __syncthreads();
    if (index + 1 < block.chunk_count) copy_chunk<flash_threads, tile_bytes>(keys, next_keys);
    commit_copies();

    state.weigh(scores, block.first_token(index));
    state.shrink();
    Fragment weights[strip_count];
    pack_weights(scores, weights);
#pragma unroll
    for (int strip = 0; strip < strip_count; ++strip) {
#pragma unroll
      for (int i = 0; i < 4 * slabs; ++i) {
        Fragment value;
        load_fragment<Side::values, Operand::right>(values + i / 4 * slab_bytes(16), strip, i % 4, value);
        mma_half(state.sums[i / 4][i % 4 * 2], weights[strip], value[0], value[1]);
        mma_half(state.sums[i / 4][i % 4 * 2 + 1], weights[strip], value[2], value[3]);
      }
    }
  }
  state.store(work, block);
}

// Finish --------------------------------------------------------------------------------------------------------------

constexpr int finish_warps = 8;

// A warp merges the splits of one group of one row.
__global__ __launch_bounds__(32 * finish_warps) void finish_kernel(const __grid_constant__ AttentionWork work) {
  release_dependents();
  __shared__ alignas(16) float ordered[finish_warps][group_size];
  const int row = blockIdx.y * finish_warps + warp_index();
  const int lane = lane_index();
  const OutputWriter writer(work, blockIdx.x);
  const int column = min(static_cast<int>(blockIdx.x) * group_size + lane * 4, work.query_width() - 4);
  const int vector = row * work.layer.config.head_count + (column >> work.head_shift);
  await_inputs();
  if (row >= work.step.row_count) return;

  const __half* partial = work.partials + work.partial_offset(vector, 0) + (column & (work.head_size() - 1));
  const auto load = [&](int split) { return *reinterpret_cast<const uint2*>(partial + (split << work.head_shift)); };
  const uint2 first = load(0);
  float peak = work.log_sums[vector * work.split_count];
  const float4 gate = writer.gate(row);
  float4 sums = unpack_halves(first);
  float weight = 1;
#pragma unroll 4
  for (int split = 1; split < work.split_count; ++split) {
    const float score = work.log_sums[vector * work.split_count + split];
    const float next = fmaxf(peak, score);
    const float shrink = power_of_two(peak - next);
    const float share = power_of_two(score - next);
    sums = sums * shrink + unpack_halves(load(split)) * share;
    weight = weight * shrink + share;
    peak = next;
  }
  sums = sums * inverse_sum(weight);

  // The lane has half an octet.
  float* members = ordered[warp_index()] + lane / 16 * slab_width + lane % 2 * 32 + lane % 16 / 2;
  members[0] = sums.x;
  members[8] = sums.y;
  members[16] = sums.z;
  members[24] = sums.w;
  __syncwarp();
  writer.write(row, reinterpret_cast<const float4*>(ordered[warp_index()])[lane], gate);
}

HalfSource half_source(const AttentionWork& work, const CacheSide& cache, size_t scratch_offset) {
  if (cache.bits == 16) return {cache, false};
  const Strided pages = {work.scratch + scratch_offset, sizeof(__half) * work.kv_width() * page_tokens};
  return {{pages, 16, work.slab_count() * slab_bytes(16), cache.side}, true};
}

// Splits the keys when the queries alone would leave multiprocessors idle.
int best_split_count(int blocks, int resident_blocks, int chunks, int most) {
  constexpr int block_overhead = 4;  // In chunks: loading the queries, and writing and merging the partial results.
  const auto cost = [&](int splits) {
    return divide_up(blocks * splits, resident_blocks) * (divide_up(chunks, splits) + block_overhead);
  };
  int best = 1;
  for (int splits = 2; splits <= std::min(most, chunks); ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

}  // namespace

void attend_prefill(const Queue& queue, AttentionWork work, const AttentionScratch& scratch) {
  const int kv_heads = work.layer.config.kv_head_count;
  const int rows = work.step.row_count;
  const int tokens = work.step.prefill_length + rows;
  const HalfSource keys = half_source(work, work.key_cache, scratch.expanded_keys);
  const HalfSource values = half_source(work, work.value_cache, scratch.expanded_values);
  const bool expands = keys.expanded || values.expanded;
  const int piece = expands ? std::min(piece_tokens, tokens) : tokens;

  const bool warp_groups = queue.warp_groups && work.head_size() == 256;
  const int shared_bytes = 3 * work.slab_count() * slab_bytes(16);
  const int resident = warp_groups ? 1 : std::min(queue.shared_bytes_limit / shared_bytes, 4);
  const int query_blocks = divide_up(rows * work.group, warp_groups ? warp_group_queries : flash_queries);
  work.split_count =
      best_split_count(query_blocks * kv_heads, resident * queue.multiprocessor_count,
                       divide_up(std::min(piece, tokens - rows / 2), chunk_tokens), scratch.partial_rows / rows);
  const dim3 blocks(kv_heads * work.split_count, query_blocks);
  const auto kernel = work.slab_count() == 4   ? flash_kernel<4>
                      : work.slab_count() == 2 ? flash_kernel<2>
                                               : flash_kernel<1>;

  for (int first = 0; first < tokens; first += piece) {
    const FlashParameters parameters = {work, keys, values, first, std::min(first + piece, tokens)};
    if (expands) {
      const int chunks = divide_up(parameters.end_token - first, chunk_tokens);
      launch(queue, expand_kernel, {dim3(kv_heads * work.slab_count(), chunks, 2), 32 * strip_count}, parameters);
    }
    if (warp_groups) {
      launch_warp_group_flash(queue, blocks, parameters);
    } else {
      launch(queue, kernel, {blocks, flash_threads, shared_bytes}, parameters);
    }
  }
  launch(queue, finish_kernel,
         {dim3(divide_up(work.query_width(), group_size), divide_up(rows, finish_warps)), 32 * finish_warps}, work);
}

}  // namespace pergola::cuda
