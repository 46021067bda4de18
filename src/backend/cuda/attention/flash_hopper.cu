#include "backend/cuda/attention/flash.cuh"
#include "backend/cuda/matrix/warp_group.cuh"

// The prefill's attention for heads of 256 on cards with wgmma. Two warp groups of 64 queries each go through the
// chunks at their own pace, and each weighs a chunk's scores while the tensor cores sum the chunk before it.
namespace pergola::cuda {
namespace {

constexpr int slabs = 4;
constexpr int thread_count = 2 * warp_group_queries;
constexpr int chunk_bytes = slabs * slab_bytes(16);
constexpr int query_slab_bytes = warp_group_queries * line_bytes;
constexpr int tile_alignment = 1024;
constexpr int shared_bytes = slabs * query_slab_bytes + 4 * chunk_bytes + tile_alignment;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// clang-format off
#define PERGOLA_COLUMNS(sums) "+f"((sums)[0]), "+f"((sums)[1]), "+f"((sums)[2]), "+f"((sums)[3])
#define PERGOLA_TILE(tile)                                                                                             \
  PERGOLA_COLUMNS((tile)[0]), PERGOLA_COLUMNS((tile)[1]), PERGOLA_COLUMNS((tile)[2]), PERGOLA_COLUMNS((tile)[3]),      \
  PERGOLA_COLUMNS((tile)[4]), PERGOLA_COLUMNS((tile)[5]), PERGOLA_COLUMNS((tile)[6]), PERGOLA_COLUMNS((tile)[7])

// scores = queries times keys over 16 dimensions, added to the old scores if `keep` is not zero.
__device__ __forceinline__ void add_scores(FlashTile& scores, uint64_t queries, uint64_t keys, int keep) {
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %34, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {"
               "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
               "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
               "%32, %33, keep, 1, 1, 0, 0; }"
               : PERGOLA_TILE(scores) : "l"(queries), "l"(keys), "r"(keep));
}

// sums += weights times values over 16 tokens.
__device__ __forceinline__ void add_values(FlashTile (&sums)[slabs], const Fragment& weights, uint64_t values) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {" PERGOLA_NUMBERS_128 "}, "
               "{%128, %129, %130, %131}, %132, 1, 1, 1, 1;"
               : PERGOLA_TILE(sums[0]), PERGOLA_TILE(sums[1]), PERGOLA_TILE(sums[2]), PERGOLA_TILE(sums[3])
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(values));
}
// clang-format on

__device__ __forceinline__ void pin_all(FlashTile& tile) {
#pragma unroll
  for (int i = 0; i < 32; ++i) pin(tile[i / 4][i % 4]);
}

__device__ __forceinline__ void pin_all(FlashTile (&tiles)[slabs]) {
#pragma unroll
  for (int i = 0; i < slabs; ++i) pin_all(tiles[i]);
}

struct RingState {
  uint64_t filled[2];
  unsigned finished_warps[2];
};

// Two buffers of keys, or of values. The last warp to finish with one asks for its next chunk, so none has to wait.
class ChunkRing {
 public:
  __device__ __forceinline__ ChunkRing(const FlashBlock& block, const HalfSource& source, uint32_t buffers,
                                       RingState& state)
      : block_(block), source_(source), buffers_(buffers), state_(state) {}

  // By one thread.
  __device__ __forceinline__ void start() const {
    for (int index = 0; index < 2; ++index) {
      initialize_barrier(barrier(index), 1);
      state_.finished_warps[index] = 0;
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    for (int index = 0; index < min(block_.chunk_count, 2); ++index) request(index);
  }

  __device__ __forceinline__ uint32_t await(int index) const {
    await_barrier(barrier(index), index >> 1 & 1);
    return buffer(index);
  }

  __device__ __forceinline__ void release(int index) const {
    constexpr unsigned last = thread_count / 32 - 1;
    if (lane_index() == 0 && index + 2 < block_.chunk_count &&
        atomicInc(&state_.finished_warps[index & 1], last) == last) {
      request(index + 2);
    }
    __syncwarp();
  }

 private:
  __device__ __forceinline__ uint32_t barrier(int index) const { return shared_address(&state_.filled[index & 1]); }
  __device__ __forceinline__ uint32_t buffer(int index) const { return buffers_ + (index & 1) * chunk_bytes; }

  __device__ __forceinline__ void request(int index) const {
    expect_bytes(barrier(index), chunk_bytes);
    copy_bulk(buffer(index), block_.chunk(source_, index), chunk_bytes, barrier(index));
  }

  const FlashBlock& block_;
  const HalfSource& source_;
  uint32_t buffers_;
  RingState& state_;
};

__device__ __forceinline__ void attend_block(const FlashParameters& parameters) {
  extern __shared__ std::byte warp_group_memory[];
  __shared__ RingState rings[2];
  const AttentionWork& work = parameters.work;
  const uint32_t queries = round_up<uint32_t>(shared_address(warp_group_memory), tile_alignment);
  const FlashBlock block(parameters, warp_group_queries);
  const ChunkRing keys(block, parameters.keys, queries + slabs * query_slab_bytes, rings[0]);
  const ChunkRing values(block, parameters.values, queries + slabs * query_slab_bytes + 2 * chunk_bytes, rings[1]);
  await_inputs();
  if (block.chunk_count == 0) {
    if (!block.continues()) FlashSums<slabs>(work, block).store(work, block);
    return;
  }
  if (threadIdx.x == 0) keys.start();
  if (threadIdx.x == 32) values.start();
  copy_queries<thread_count, slabs, warp_group_queries>(queries, work, block.kv_head, block.first_query,
                                                        block.query_count());
  commit_copies();
  FlashSums<slabs> state(work, block);
  await_copies<0>();
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();

  const int warp_group = uniform_warp_index() / 4;
  const uint64_t own_queries = describe_rows(queries + warp_group * 64 * line_bytes);
  FlashTile scores = {};
  Fragment weights[strip_count];
  const auto start_scores = [&](int index) {
    const uint64_t chunk = describe_rows(keys.await(index));
    fence_products();
#pragma unroll
    for (int i = 0; i < 4 * slabs; ++i) {
      add_scores(scores, own_queries + (i / 4 * query_slab_bytes + i % 4 * 32) / 16,
                 chunk + (i / 4 * slab_bytes(16) + i % 4 * 32) / 16, i);
    }
    commit_products();
  };
  const auto weigh_scores = [&](int index) {
    pin_all(scores);
    state.weigh(scores, block.first_token(index));
    pin_all(scores);
    // Its branch also keeps the assembler from moving the next wait ahead of the weighing.
    keys.release(index);
  };
  const auto start_sums = [&](int index) {
    // Read across the lines, the values also need the distance between slabs.
    const uint64_t chunk = describe_rows(values.await(index)) + ((slab_bytes(16) / 16 - 1) << 16);
    pin_all(state.sums);
    fence_products();
#pragma unroll
    for (int i = 0; i < strip_count; ++i)
      add_values(state.sums, weights[i], chunk + i * strip_tokens * line_bytes / 16);
    commit_products();
  };

  start_scores(0);
  await_products<0>();
  weigh_scores(0);
  state.shrink();
  pack_weights(scores, weights);
  for (int index = 1; index < block.chunk_count; ++index) {
    start_scores(index);
    start_sums(index - 1);
    await_products<1>();
    weigh_scores(index);
    await_products<0>();
    pin_all(state.sums);
    pin_all(scores);
    values.release(index - 1);
    state.shrink();
    pack_weights(scores, weights);
  }
  start_sums(block.chunk_count - 1);
  await_products<0>();
  pin_all(state.sums);
  state.store(work, block);
}

#endif

__global__ __launch_bounds__(thread_count, 1) void warp_group_kernel(
    [[maybe_unused]] const __grid_constant__ FlashParameters parameters) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  release_dependents();
  attend_block(parameters);
#endif
}

}  // namespace

void launch_warp_group_flash(const Queue& queue, dim3 blocks, const FlashParameters& parameters) {
  launch(queue, warp_group_kernel, {blocks, thread_count, shared_bytes}, parameters);
}

}  // namespace pergola::cuda
