#include "backend/cuda/expert_cache/cache.cuh"
#include "backend/cuda/primitives.cuh"
#include "core/error.h"

namespace pergola::cuda {
namespace {

// A slot's rank is its last use above its number. The least is evicted first.
constexpr int slot_bits = 20;
constexpr uint64_t passing_use = 1;
constexpr uint64_t current_use = ~uint64_t{0} >> slot_bits;

constexpr int admit_threads = max_cached_experts;

struct AdmitJob {
  CacheView cache;
  int32_t* table;
  CachedExperts::Request request;
};

// Each thread looks after the slots that equal its index modulo the block's size.
__device__ uint64_t least_own_rank(const CacheView& cache) {
  uint64_t least = ~uint64_t{0};
  for (int slot = threadIdx.x; slot < cache.slot_count; slot += admit_threads)
    least = min(least, cache.slots[slot].last_use << slot_bits | slot);
  return least;
}

__device__ uint64_t least_in_warp(uint64_t value) {
  for (int distance = 16; distance > 0; distance /= 2) value = min(value, __shfl_xor_sync(whole_warp, value, distance));
  return value;
}

// Gives each miss the slot of least rank.
__device__ void evict(const AdmitJob& job, const int* missing, int miss_count) {
  constexpr int warp_count = admit_threads / 32;
  __shared__ uint64_t ranks[2][warp_count];
  uint64_t own = least_own_rank(job.cache);
  for (int miss = 0; miss < miss_count; ++miss) {
    const uint64_t of_warp = least_in_warp(own);
    if (lane_index() == 0) ranks[miss % 2][warp_index()] = of_warp;
    __syncthreads();
    if (own != least_in_warp(ranks[miss % 2][lane_index() % warp_count])) continue;
    const int index = static_cast<int>(own % (1 << slot_bits));
    CacheSlot& slot = job.cache.slots[index];
    if (slot.entry != nullptr) *slot.entry = 0;
    slot = {current_use, job.table + missing[miss]};
    *slot.entry = index + 1;
    job.cache.header->misses[miss] = {missing[miss], index};
    own = least_own_rank(job.cache);
  }
}

// One block, with a thread for each of the layer's experts.
__global__ void __launch_bounds__(admit_threads) admit_kernel(const __grid_constant__ AdmitJob job) {
  __shared__ int places[admit_threads];  // First whether each expert is wanted, then its slot.
  __shared__ int missing[admit_threads];
  __shared__ int miss_count;
  release_dependents();
  const auto& [experts, slots, count, stride, is_use] = job.request;
  const int expert = threadIdx.x;
  places[expert] = 0;
  if (expert == 0) miss_count = 0;
  __syncthreads();
  await_inputs();
  const uint64_t clock = job.cache.header->clock;
  for (int i = threadIdx.x; i < count; i += admit_threads) atomicOr(&places[experts[i * stride]], 1);
  __syncthreads();

  const bool is_wanted = places[expert] != 0;
  int slot = is_wanted ? job.table[expert] - 1 : -1;
  uint64_t last_use = passing_use;
  if (slot >= 0) {
    last_use = job.cache.slots[slot].last_use;
    job.cache.slots[slot].last_use = current_use;
  } else if (is_wanted) {
    missing[atomicAdd(&miss_count, 1)] = expert;
  }
  __syncthreads();
  if (miss_count > 0) evict(job, missing, miss_count);
  __syncthreads();

  if (is_wanted) {
    if (slot < 0) slot = job.table[expert] - 1;
    job.cache.slots[slot].last_use = is_use ? passing_use + 1 + clock : last_use;
    places[expert] = slot;
  }
  if (expert == 0) job.cache.header->clock = clock + 1, job.cache.header->miss_count = miss_count;
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += admit_threads) slots[i * stride] = places[experts[i * stride]];
}

constexpr int fetch_threads = 256;
constexpr int fetch_loads = 4;  // By a thread at once.

struct FetchJob {
  CacheView cache;
  const uint4* home;
  int expert_words;
};

__global__ void __launch_bounds__(fetch_threads) fetch_kernel(const __grid_constant__ FetchJob job) {
  constexpr int piece_words = fetch_threads * fetch_loads;
  release_dependents();
  await_inputs();
  const CacheHeader& header = *job.cache.header;
  const int expert_pieces = divide_up(job.expert_words, piece_words);
  const int piece_count = header.miss_count * expert_pieces;
  for (int piece = blockIdx.x; piece < piece_count; piece += gridDim.x) {
    const auto [expert, slot] = header.misses[piece / expert_pieces];
    const uint4* source = job.home + static_cast<size_t>(expert) * job.expert_words;
    auto* destination = reinterpret_cast<uint4*>(job.cache.weights + slot * job.cache.slot_bytes);
    const int first = piece % expert_pieces * piece_words + threadIdx.x;
    uint4 words[fetch_loads] = {};
#pragma unroll
    for (int i = 0; i < fetch_loads; ++i) {
      if (first + i * fetch_threads < job.expert_words) words[i] = __ldcs(source + first + i * fetch_threads);
    }
#pragma unroll
    for (int i = 0; i < fetch_loads; ++i) {
      if (first + i * fetch_threads < job.expert_words) destination[first + i * fetch_threads] = words[i];
    }
  }
}

}  // namespace

CacheView allocate_expert_cache(Card& card, const WorkspaceShape& shape) {
  const auto [slot_count, slot_bytes] = shape.expert_cache;
  if (slot_count == 0) return {};
  const int expert_count = shape.config.experts.count;
  if (expert_count > max_cached_experts || slot_count < expert_count || slot_count >= 1 << slot_bits)
    fail("an expert cache of {} slots cannot serve layers of {} experts", slot_count, expert_count);
  const CacheLayout layout(shape);
  std::byte* base = card.allocate(layout.bytes).data();
  return {base,
          slot_bytes,
          slot_count,
          reinterpret_cast<CacheHeader*>(base + layout.header),
          reinterpret_cast<CacheSlot*>(base + layout.slots),
          reinterpret_cast<int32_t*>(base + layout.chosen_slots)};
}

CachedExperts::CachedExperts(Card& card, MatrixLoader& loader, const CacheView& cache, const ExpertMatrices& matrices)
    : cache_(cache), expert_bytes_(caching_cost(matrices).expert_bytes) {
  constexpr const char* action = "loading experts";
  if (expert_bytes_ > cache.slot_bytes) fail("{} does not fit the expert cache", matrices.gates.front().name);
  const size_t count = matrices.gates.size() - 1;
  const Queue& queue = card.select();
  home_ = try_to_pin(count * expert_bytes_);
  if (!home_) fail("the system would not pin host memory for the experts; --expert-cache 0 runs them on the CPU");
  table_ = reinterpret_cast<int32_t*>(card.allocate(count * sizeof(int32_t)).data());

  size_t offset = 0;
  DeviceMatrix* stack = stacks_.data();
  for (const std::vector<Matrix>* list : {&matrices.gates, &matrices.ups, &matrices.downs}) {
    const PackedShape shape = packed_shape(list->front());
    const std::span<std::byte> space(cache.weights, stack_bytes(shape, count));
    check(cudaMemsetAsync(space.data(), 0, space.size(), queue.stream), action);
    queue.fenced = true;
    {
      const Card::Detour detour(card, space);
      *stack = loader.load(std::span(*list).first(count));
    }
    check(cudaMemcpy2DAsync(home_.get() + offset, expert_bytes_, stack->weights, shape.weight_bytes(),
                            shape.weight_bytes(), count, cudaMemcpyDeviceToHost, queue.stream),
          action);
    if (const size_t bytes = scale_bytes(shape, count); bytes > 0) {
      auto* scales = reinterpret_cast<__half*>(card.allocate(bytes).data());
      check(cudaMemcpyAsync(scales, stack->input_scales, bytes, cudaMemcpyDeviceToDevice, queue.stream), action);
      stack->output_scales = scales + (stack->output_scales - stack->input_scales);
      stack->input_scales = scales;
    }
    stack->weights = cache.weights + offset;
    stack->slot_bytes = cache.slot_bytes;
    offset += shape.weight_bytes();
    ++stack;
  }
}

const int32_t* CachedExperts::admit(const Queue& queue, const int32_t* experts, int count) const {
  serve(queue, {experts, cache_.chosen_slots, count, 1, true});
  return cache_.chosen_slots;
}

void CachedExperts::admit_in_passing(const Queue& queue, int32_t* experts, int count, int stride) const {
  serve(queue, {experts, experts, count, stride, false});
}

void CachedExperts::serve(const Queue& queue, const Request& request) const {
  launch(queue, admit_kernel, {1, admit_threads}, AdmitJob{cache_, table_, request});
  launch(
      queue, fetch_kernel, {queue.multiprocessor_count, fetch_threads},
      FetchJob{cache_, reinterpret_cast<const uint4*>(home_.get()), static_cast<int>(expert_bytes_ / sizeof(uint4))});
}

}  // namespace pergola::cuda
