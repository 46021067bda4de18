#include <algorithm>

#include "backend/cuda/attention/work.cuh"

// A decode step's attention to the older keys. Chunk c always belongs to split c % split_count, and masked keys change
// no bit, so a row's arithmetic depends on its position alone.
namespace pergola::cuda {
namespace {

// Every key and value is unpacked once, whatever the number of queries: for the scores a warp takes one strip of one
// half of every slab, and for the sums every strip of one half of one slab.
constexpr int split_threads = 32 * 2 * strip_count;
// On each multiprocessor. They fill its registers, which makes them spread evenly.
constexpr int resident_blocks = 2;
constexpr int tile_queries = 8;
constexpr int max_tiles = 6;
// Sixteen lanes share a query's softmax.
constexpr int pass_queries = split_threads / 16;
constexpr int max_passes = max_tiles * tile_queries / pass_queries;

// One query's scores for a chunk, from each half of the slabs. The padding also avoids bank conflicts.
struct alignas(16) ScoreLine {
  union {
    float scores[2][chunk_tokens];
    uint32_t weights[chunk_tokens / 2];  // In pairs, once the scores are read.
  };
  float shrink;  // The factor that this chunk brings to the query's sums.
  float inverse_sum;
};

struct SplitParameters {
  AttentionWork work;
  int blocks_per_run;  // For each head and split.
  int tiles_per_block;
  int buffer_count;  // 1 or 2 chunks of keys, and as many of values.
};

constexpr int tile_bytes(int head_size) { return tile_queries * (head_size * sizeof(__half) + sizeof(ScoreLine)); }

// Streams a block's chunks through shared memory. Each request commits one group of copies, even past the end.
template <int slabs>
struct ChunkStream {
  const SplitParameters& parameters;
  const int32_t* pages;
  int kv_head;
  int chunk_count;
  std::byte* buffers;

  __device__ __forceinline__ unsigned first_token(int index) const {
    return (blockIdx.z + index * parameters.work.split_count) * chunk_tokens;
  }

  __device__ __forceinline__ int page(int index) const {
    return index < chunk_count ? pages[first_token(index) / page_tokens] : 0;
  }

  __device__ __forceinline__ const CacheSide& cache(Side side) const {
    return side == Side::keys ? parameters.work.key_cache : parameters.work.value_cache;
  }

  __device__ __forceinline__ int pair_bytes() const {
    return cache(Side::keys).chunk_bytes + cache(Side::values).chunk_bytes;
  }

  __device__ __forceinline__ std::byte* buffer(Side side, int index) const {
    return buffers + (index & (parameters.buffer_count - 1)) * pair_bytes() +
           (side == Side::keys ? 0 : cache(Side::keys).chunk_bytes);
  }

  __device__ __forceinline__ std::byte* end() const { return buffers + parameters.buffer_count * pair_bytes(); }

  __device__ __forceinline__ void request(Side side, int index, int page) const {
    if (index < chunk_count) {
      copy_chunk<split_threads, slabs * slab_bytes(16)>(shared_address(buffer(side, index)),
                                                        cache(side).chunk(page, kv_head, first_token(index)),
                                                        cache(side).chunk_bytes);
    }
    commit_copies();
  }

  // Waits for all but the newest `pending` requests, and those for the other buffer.
  template <int pending>
  __device__ __forceinline__ void await() const {
    if (parameters.buffer_count == 1) {
      await_copies<pending>();
    } else {
      await_copies<pending + 2>();
    }
    __syncthreads();
  }
};

// Reads the warp's patches of a chunk, with code made for the cache's width. In the search for that, 9 stands for 16.
template <Side side, int count, int low = 2, int high = 9>
__device__ __forceinline__ void read_patches(const std::byte* chunk, int bits, Patch (&patches)[count]) {
  if constexpr (low < high) {
    if (bits <= (low + high) / 2) {
      read_patches<side, count, low, (low + high) / 2>(chunk, bits, patches);
    } else {
      read_patches<side, count, (low + high) / 2 + 1, high>(chunk, bits, patches);
    }
  } else {
    const int half = warp_index() % 2;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int slab = side == Side::keys ? i : warp_index() / 2;
      const int strip = side == Side::keys ? warp_index() / 2 : i;
      if constexpr (low <= 8) {
        unpack_patch<side>(chunk + slab * slab_bytes(low), strip, half, low, patches[i]);
      } else {
        load_fragment<side>(shared_address(chunk) + slab * slab_bytes(16), strip, 2 * half, patches[i][0]);
        load_fragment<side>(shared_address(chunk) + slab * slab_bytes(16), strip, 2 * half + 1, patches[i][1]);
      }
    }
  }
}

template <int slabs>
__device__ __forceinline__ void score(const Patch (&keys)[slabs], uint32_t queries, int query_count, ScoreLine* lines) {
  const int lane = lane_index();
  const int half = warp_index() % 2;
  queries += lane % 8 * line_bytes + (((half * 4 + lane / 8) ^ lane % 8) << 4);
  const int key = warp_index() / 2 * strip_tokens + lane / 4;
#pragma unroll 1
  for (int first = 0; first < query_count; first += tile_queries) {
    float sums[2][4] = {};
#pragma unroll
    for (int slab = 0; slab < slabs; ++slab) {
      uint32_t query[4];
      load_matrices(query, queries + (first * slabs + slab * tile_queries) * line_bytes);
      mma_half(sums[0], keys[slab][0], query[0], query[1]);
      mma_half(sums[1], keys[slab][1], query[2], query[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      lines[first + lane % 4 * 2 + i % 2].scores[half][key + i / 2 * 8] = sums[0][i] + sums[1][i];
    }
  }
}

// One query's running softmax. Roundings are spelled out, so that every pass's copy of the code agrees.
struct Softmax {
  int key_count = 0;
  float peak = lowest_score;
  float sum = 0;  // Of this lane's keys.

  // Needs the whole warp.
  __device__ __forceinline__ void weigh(ScoreLine& line, int first_token) {
    const int own = threadIdx.x % 16;
    const int left = key_count - first_token - own * 4;
    float4 a =
        reinterpret_cast<const float4*>(line.scores[0])[own] + reinterpret_cast<const float4*>(line.scores[1])[own];
    a = {left > 0 ? a.x : -INFINITY, left > 1 ? a.y : -INFINITY, left > 2 ? a.z : -INFINITY,
         left > 3 ? a.w : -INFINITY};
    float next = fmaxf(fmaxf(fmaxf(a.x, a.y), fmaxf(a.z, a.w)), peak);
#pragma unroll
    for (int distance = 1; distance < 16; distance *= 2)
      next = fmaxf(next, __shfl_xor_sync(whole_warp, next, distance));
    const float shrink = power_of_two(peak - next);
    peak = next;
    a = {power_of_two(a.x - peak), power_of_two(a.y - peak), power_of_two(a.z - peak), power_of_two(a.w - peak)};
    sum = fmaf(sum, shrink, (a.x + a.y) + (a.z + a.w));
    __syncwarp();
    reinterpret_cast<uint2*>(line.weights)[own] = pack_halves(a);
    if (own == 0) line.shrink = shrink;
  }
};

// A tile of queries as columns, and twice 16 dimensions as rows.
using TileSums = float[2][4];

__device__ __forceinline__ void add_values(const Patch (&values)[strip_count], const ScoreLine* lines, TileSums& sums) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] *= lines[lane % 4 * 2 + i % 2].shrink;
  uint32_t weights[2][4];
  load_matrices(weights[0], shared_address(lines[lane % 8].weights + lane / 8 * 4));
  load_matrices(weights[1], shared_address(lines[lane % 8].weights + lane / 8 * 4 + 16));
#pragma unroll
  for (int i = 0; i < 2 * strip_count; ++i) {
    const int strip = i / 2;
    mma_half(sums[i % 2], values[strip][i % 2], weights[strip / 2][strip % 2 * 2],
             weights[strip / 2][strip % 2 * 2 + 1]);
  }
}

// Blocks are (share of a run's queries and KV head, run, split), so that those with work in a short context come first.
template <int slabs>
__global__ __launch_bounds__(split_threads,
                             resident_blocks) void split_kernel(const __grid_constant__ SplitParameters parameters) {
  release_dependents();
  extern __shared__ __align__(128) std::byte split_memory[];
  const AttentionWork& work = parameters.work;
  const DeviceRun& run = work.step.runs[blockIdx.y];
  const int kv_head = blockIdx.x / parameters.blocks_per_run;
  const int capacity = parameters.tiles_per_block * tile_queries;
  const int first_query = run.first_row * work.group + blockIdx.x % parameters.blocks_per_run * capacity;
  const int query_count = min(capacity, (run.first_row + run.row_count) * work.group - first_query);
  const int chunks = divide_up(max(older_keys(run.length + run.row_count - 1), 0), chunk_tokens);
  if (chunks <= blockIdx.z || query_count <= 0) {
    // Idle blocks make room at once. One that waits is enough to keep the kernels in order.
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) await_inputs();
    return;
  }

  // `prepare` may still be writing to these chunks, but only at tokens that are masked.
  const ChunkStream<slabs> stream = {parameters, pages_of(work.step, run.slot), kv_head,
                                     divide_up<int>(chunks - blockIdx.z, work.split_count), split_memory};
#pragma unroll 1
  for (int index = 0; index < parameters.buffer_count; ++index) {
    stream.request(Side::keys, index, stream.page(index));
    stream.request(Side::values, index, stream.page(index));
  }
  const uint32_t queries = shared_address(stream.end());
  auto* lines = reinterpret_cast<ScoreLine*>(stream.end() + capacity * slabs * line_bytes);
  const int own_query = threadIdx.x / 16;
  const auto has_pass = [&](int pass) { return pass * pass_queries + warp_index() * 2 < query_count; };
  const bool has_values = warp_index() < 2 * slabs;
  Softmax softmax[max_passes];
#pragma unroll
  for (int pass = 0; pass < max_passes; ++pass) {
    const int row = work.row_of(first_query + min(pass * pass_queries + own_query, query_count - 1));
    softmax[pass].key_count = older_keys(run.length + work.step.rows[row].depth);
  }
  await_inputs();
  copy_queries<split_threads, slabs, tile_queries>(queries, work, kv_head, first_query, query_count);
  commit_copies();
  await_copies<0>();

  TileSums sums[max_tiles] = {};
  int page = 0;
  for (int index = 0; index < stream.chunk_count; ++index) {
    const int ahead = index + parameters.buffer_count;
    stream.template await<0>();
    if (index > 0) stream.request(Side::values, ahead - 1, page);
    page = stream.page(ahead);
    Patch keys[slabs];
    read_patches<Side::keys>(stream.buffer(Side::keys, index), work.key_cache.bits, keys);
    score(keys, queries, query_count, lines);
    __syncthreads();
    stream.request(Side::keys, ahead, page);
#pragma unroll
    for (int pass = 0; pass < max_passes; ++pass) {
      if (has_pass(pass)) softmax[pass].weigh(lines[pass * pass_queries + own_query], stream.first_token(index));
    }
    stream.template await<1>();
    if (!has_values) continue;
    Patch values[strip_count];
    read_patches<Side::values>(stream.buffer(Side::values, index), work.value_cache.bits, values);
#pragma unroll
    for (int tile = 0; tile < max_tiles; ++tile) {
      if (tile * tile_queries >= query_count) break;
      add_values(values, lines + tile * tile_queries, sums[tile]);
    }
  }

#pragma unroll
  for (int pass = 0; pass < max_passes; ++pass) {
    if (!has_pass(pass)) break;
    const float sum = warp_sum<16>(softmax[pass].sum);
    const int query = pass * pass_queries + own_query;
    if (threadIdx.x % 16 != 0 || query >= query_count) continue;
    lines[query].inverse_sum = inverse_sum(sum);
    work.log_sums[work.vector_of(kv_head, first_query + query) * work.split_count + blockIdx.z] =
        log_sum(softmax[pass].peak, sum);
  }
  __syncthreads();
  if (!has_values) return;
  const int dimension = warp_index() / 2 * slab_width + lane_index() / 4 * 8 + warp_index() % 2 * 4;
#pragma unroll
  for (int i = 0; i < 2 * max_tiles; ++i) {
    const int column = i % 2;
    const int query = i / 2 * tile_queries + lane_index() % 4 * 2 + column;
    if (query >= query_count) break;
    const TileSums& own = sums[i / 2];
    const float4 members = {own[0][column], own[0][column + 2], own[1][column], own[1][column + 2]};
    __half* partial = work.partials + work.partial_offset(work.vector_of(kv_head, first_query + query), blockIdx.z);
    *reinterpret_cast<uint2*>(partial + dimension) = pack_halves(members * lines[query].inverse_sum);
  }
}

}  // namespace

int attend_splits(const Queue& queue, AttentionWork work) {
  const AttentionConfig& config = work.layer.config;
  const StepView& step = work.step;
  // The number of splits shapes the arithmetic, so it may depend on the card and the model, but not on the step.
  work.split_count = std::clamp(resident_blocks * queue.multiprocessor_count / config.kv_head_count, 1,
                                max_decode_splits(config, work.context));

  const int pair_bytes = work.key_cache.chunk_bytes + work.value_cache.chunk_bytes;
  const int longest_run = std::min(step.row_count - step.run_count + 1, max_tree_rows);
  const int tiles = divide_up(longest_run * work.group, tile_queries);
  // Half of a multiprocessor's shared memory, on cards where that is enough for any cache.
  const int budget =
      queue.shared_bytes_limit >= 200 * 1024 ? queue.shared_bytes_limit / 2 - 1024 : queue.shared_bytes_limit;
  const int room = std::min((budget - pair_bytes) / tile_bytes(config.head_size), max_tiles);
  SplitParameters parameters = {work};
  parameters.blocks_per_run = divide_up(tiles, room);
  parameters.tiles_per_block = divide_up(tiles, parameters.blocks_per_run);
  const int query_bytes = parameters.tiles_per_block * tile_bytes(config.head_size);
  parameters.buffer_count = 2 * pair_bytes + query_bytes <= budget ? 2 : 1;
  launch(queue,
         work.slab_count() == 4   ? split_kernel<4>
         : work.slab_count() == 2 ? split_kernel<2>
                                  : split_kernel<1>,
         {dim3(parameters.blocks_per_run * config.kv_head_count, step.run_count, work.split_count), split_threads,
          parameters.buffer_count * pair_bytes + query_bytes},
         parameters);
  return work.split_count;
}

}  // namespace pergola::cuda
