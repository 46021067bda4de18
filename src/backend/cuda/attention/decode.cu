#include <algorithm>

#include "backend/cuda/attention/work.cuh"

// Attention for decode steps. Chunk c of the keys always belongs to split c % split_count, and a row's newest keys,
// which may be its ancestors in a tree, are always left to the merge. So a row's arithmetic depends on its position
// alone.
namespace pergola::cuda {
namespace {

constexpr int recent_keys = max_tree_rows;

// How many keys the splits cover for the token at `position`. All of them are committed.
constexpr int older_keys(int position) { return position + 1 - recent_keys; }

// Splits --------------------------------------------------------------------------------------------------------------

// Every key and value is unpacked once, whatever the number of queries: for the scores a warp takes one strip of one
// half of every slab, and for the sums every strip of one half of one slab.
constexpr int split_threads = 32 * 2 * strip_count;
constexpr int resident_blocks = 2;  // On each multiprocessor. They fill its registers, so they spread evenly.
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

// Reads the warp's patches of a chunk, with code made for the cache's width.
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

// Merge ---------------------------------------------------------------------------------------------------------------

constexpr int gathering_warps = recent_keys / 2;
constexpr int merge_threads = 32 * (gathering_warps + span_width / group_size);

// What each gathering warp hands to the writing ones.
struct Gathered {
  float sums[gathering_warps][span_width];
  float2 peak_and_weight[gathering_warps][span_width / slab_width];
};

// Where the key at `position` lies, as `row` sees the sequence.
__device__ __forceinline__ int cached_token(const DeviceRow& row, int length, int position) {
  if (position < length) return max(position, 0);
  uint32_t ancestors = row.ancestors;
  for (int depth = position - length; depth > 0; --depth) ancestors &= ancestors - 1;
  return length + __ffs(ancestors) - 1;
}

// A warp takes two of the recent keys and its share of the splits, each of which counts as one more key. Lanes hold
// octets.
__device__ __forceinline__ void gather(const AttentionWork& work, Gathered& gathered) {
  const DeviceRow row = work.step.rows[blockIdx.y];
  const DeviceRun& run = work.step.runs[row.run];
  const int32_t* pages = pages_of(work.step, run.slot);
  const int lane = lane_index();
  const int column = min(static_cast<int>(blockIdx.x) * span_width + lane * 8, work.query_width() - 8);
  const int head = column >> work.head_shift;
  const int dimension = column & (work.head_size() - 1);
  const int vector = blockIdx.y * work.layer.config.head_count + head;
  const int key_count = older_keys(run.length + row.depth);
  const int split_count = min(divide_up(max(key_count, 0), chunk_tokens), work.split_count);
  const int position = key_count + 2 * warp_index();
  const auto place = [&](const CacheSide& cache, int i) {
    return OctetPlace(cache, work.head_size(), pages, cached_token(row, run.length, position + i),
                      ((head / work.group << work.head_shift) + dimension) / 8);
  };
  const OctetPlace places[] = {place(work.key_cache, 0), place(work.key_cache, 1), place(work.value_cache, 0),
                               place(work.value_cache, 1)};
  const __half* query = work.scaled_queries + (static_cast<size_t>(vector) << work.head_shift) +
                        dimension / slab_width * slab_width + lane % 8;
  const __half* partial = work.partials + work.partial_offset(vector, 0) + dimension;
  const float* log_sums = work.log_sums + vector * work.split_count;
  constexpr int batch = 3;
  uint4 partials[batch];
  float scores[batch];
  const auto load_batch = [&](int first) {
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int split = first + i * gathering_warps;
      partials[i] =
          split < split_count ? *reinterpret_cast<const uint4*>(partial + (split << work.head_shift)) : uint4{};
      scores[i] = split < split_count ? log_sums[split] : -INFINITY;
    }
  };

  await_inputs();
  load_batch(warp_index());
  __half members[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) members[i] = query[i * 8];
  const StoredOctet keys[] = {places[0].load(), places[1].load()};
  const StoredOctet values[] = {places[2].load(), places[3].load()};

  float2 pairs[8];
  decode_octets(keys, work.key_cache.bits, pairs);
  float2 score = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    score = {fmaf(__half2float(members[i]), pairs[i].x, score.x), fmaf(__half2float(members[i]), pairs[i].y, score.y)};
  }
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float2 other = {__shfl_xor_sync(whole_warp, score.x, distance),
                          __shfl_xor_sync(whole_warp, score.y, distance)};
    if (distance * 8 < work.head_size()) score = {score.x + other.x, score.y + other.y};
  }
  score = {position >= 0 ? score.x : -INFINITY, position + 1 >= 0 ? score.y : -INFINITY};
  float peak = fmaxf(fmaxf(score.x, score.y), lowest_score);
  const float2 weights = {power_of_two(score.x - peak), power_of_two(score.y - peak)};
  float weight = weights.x + weights.y;
  decode_octets(values, work.value_cache.bits, pairs);
  float sums[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    sums[i] = fmaf(weights.x, pairs[i].x, fmaf(weights.y, pairs[i].y, 0));
  }

  for (int first = warp_index(); first < split_count;) {
    const float next = fmaxf(fmaxf(peak, scores[0]), fmaxf(scores[1], scores[2]));
    const float shrink = power_of_two(peak - next);
    peak = next;
    weight *= shrink;
#pragma unroll
    for (float& sum : sums) sum *= shrink;
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const float share = power_of_two(scores[i] - peak);
      const float4 low = unpack_halves({partials[i].x, partials[i].y});
      const float4 high = unpack_halves({partials[i].z, partials[i].w});
      const float terms[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      weight += share;
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = fmaf(share, terms[j], sums[j]);
    }
    first += batch * gathering_warps;
    if (first < split_count) load_batch(first);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) gathered.sums[warp_index()][lane / 8 * slab_width + i * 8 + lane % 8] = sums[i];
  if (lane % 8 == 0) gathered.peak_and_weight[warp_index()][lane / 8] = {peak, weight};
}

// For the warps of a block that reach it by different paths.
__device__ __forceinline__ void meet_in_merge() { asm volatile("barrier.sync 1, %0;" ::"n"(merge_threads) : "memory"); }

// A block makes one span of one row's operand.
__global__ __maxnreg__(80) void merge_kernel(const __grid_constant__ AttentionWork work) {
  release_dependents();
  __shared__ alignas(16) Gathered gathered;
  if (warp_index() < gathering_warps) {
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

void attend_decode(const Queue& queue, AttentionWork work) {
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
  launch(queue, merge_kernel, {dim3(divide_up(work.query_width(), span_width), step.row_count), merge_threads}, work);
}

}  // namespace pergola::cuda
