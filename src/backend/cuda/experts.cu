#include "backend/cuda/experts.cuh"
#include "core/error.h"

namespace pergola::cuda {
namespace {

constexpr int max_expert_groups = 4;
constexpr int max_chosen = 15;
constexpr int task_warps = 4;
constexpr int sort_threads = 1024;

// A row has a task for each choice and one for the shared expert. With few rows each choice is a batch of its own,
// which needs no sorting, and whose result cannot depend on other rows.
struct Tasks {
  ExpertConfig config;
  int row_count;
  int32_t* experts;  // As in Mixture.
  int32_t* places;
  float* weights;
  bool rehearses;

  __device__ int place(int row, int choice) const {
    if (choice == config.chosen) return row;
    return places != nullptr ? places[row * config.chosen + choice] : row * config.chosen + choice;
  }
};

struct Router {
  ProductView logits, shared_gate;
};

// A row's router logits as a warp holds them.
using Logits = float4[max_expert_groups];

// A lane's choice of that number, if there are so many.
struct Choice {
  int expert;
  float logit;
};

// Picks a row's experts with a whole warp. Each logit becomes an integer of the same order whose low bits, well below
// its precision, are the expert's number, so that one instruction finds the next best.
__device__ __forceinline__ Choice choose(const Logits& logits, const ExpertConfig& config) {
  constexpr int number_mask = max_expert_groups * group_size - 1;
  const auto reorder = [](int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
  int keys[4 * max_expert_groups];
#pragma unroll
  for (int i = 0; i < 4 * max_expert_groups; ++i) {
    const float4 four = logits[i / 4];
    const float logit = i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
    const int expert = i / 4 * group_size + 4 * lane_index() + i % 4;
    keys[i] = expert < config.count ? (reorder(__float_as_int(logit)) | number_mask) - expert : INT_MIN;
  }
  Choice mine = {0, -INFINITY};
  for (int choice = 0; choice < config.chosen; ++choice) {
    int best = keys[0];
#pragma unroll
    for (int i = 1; i < 4 * max_expert_groups; ++i) best = max(best, keys[i]);
    best = __reduce_max_sync(whole_warp, best);
#pragma unroll
    for (int& key : keys) key = key == best ? INT_MIN : key;
    // Only broken logits can leave no key, and must not leave the stack.
    if (lane_index() == choice) mine = {min(~best & number_mask, config.count - 1), __int_as_float(reorder(best))};
  }
  return mine;
}

// Lane 0 gives `shared_logit`.
__device__ __forceinline__ void store_choices(const Tasks& tasks, int row, Choice choice, float shared_logit) {
  const int lane = lane_index();
  const int chosen = tasks.config.chosen;
  const float share = __expf(choice.logit - __shfl_sync(whole_warp, choice.logit, 0));
  const float weight = __fdividef(share, warp_sum(share));
  float* weights = tasks.weights + row * (chosen + 1);
  if (lane < chosen) tasks.experts[row * chosen + lane] = choice.expert, weights[lane] = weight;
  if (lane == 0) weights[chosen] = sigmoid(shared_logit);
}

struct RouteJob {
  Router router;
  Tasks tasks;
  int32_t* batch_experts;
  int batch_count;
};

__global__ void route_kernel(const __grid_constant__ RouteJob job) {
  release_dependents();
  await_inputs();
  const int row = blockIdx.x * task_warps + uniform_warp_index();
  if (row >= job.tasks.row_count) return;
  Logits logits = {};
#pragma unroll
  for (int group = 0; group < max_expert_groups; ++group) {
    if (group * group_size < job.tasks.config.count) logits[group] = ProductReader(job.router.logits, group).read(row);
  }
  store_choices(job.tasks, row, choose(logits, job.tasks.config), ProductReader(job.router.shared_gate, 0).read(row).x);
}

// Gives each choice a place in a batch of its expert. The order within an expert is left to chance, and changes
// nothing.
__global__ void __launch_bounds__(sort_threads) sort_kernel(const __grid_constant__ RouteJob job) {
  __shared__ int counts[max_expert_groups * group_size];
  __shared__ int starts[max_expert_groups * group_size];
  release_dependents();
  const Tasks& tasks = job.tasks;
  const int choice_count = tasks.row_count * tasks.config.chosen;
  if (threadIdx.x < tasks.config.count) counts[threadIdx.x] = 0;
  __syncthreads();
  await_inputs();
  for (int i = threadIdx.x; i < job.batch_count; i += sort_threads) job.batch_experts[i] = -1;
#pragma unroll 4
  for (int i = threadIdx.x; i < choice_count; i += sort_threads)
    tasks.places[i] = atomicAdd(&counts[tasks.experts[i]], 1);
  __syncthreads();
  if (threadIdx.x < tasks.config.count) {
    int batch = 0;
    for (int i = 0; i < threadIdx.x; ++i) batch += divide_up(counts[i], narrow_rows);
    starts[threadIdx.x] = batch * narrow_rows;
    for (int i = 0; i < divide_up(counts[threadIdx.x], narrow_rows); ++i) job.batch_experts[batch + i] = threadIdx.x;
  }
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < choice_count; i += sort_threads) tasks.places[i] += starts[tasks.experts[i]];
}

// In this and the next kernel, a block's warps take the groups of one task, and index 1 is the shared expert's.
struct SpreadJob {
  Router router;
  Tasks tasks;
  Norm norm;
  OperandView gates[2], ups[2];
};

// Routes a row with a whole block, each of whose warps adds the many parts of one group of logits.
__device__ __forceinline__ Choice route_together(const SpreadJob& job, int row, bool stores, bool live) {
  __shared__ float4 passes[2][max_expert_groups + 1][32];
  auto& finished = passes[live];
  const int warp = uniform_warp_index();
  const int group_count = divide_up(job.tasks.config.count, group_size);
  for (int group = warp; group < group_count + stores; group += task_warps) {
    const bool is_gate = group == group_count;
    const ProductReader reader(is_gate ? job.router.shared_gate : job.router.logits, is_gate ? 0 : group);
    finished[group][lane_index()] = reader.finish(reader.fetch<16>(row));
  }
  __syncthreads();
  Logits logits;
#pragma unroll
  for (int group = 0; group < max_expert_groups; ++group)
    logits[group] = finished[min(group, group_count - 1)][lane_index()];
  const Choice choice = choose(logits, job.tasks.config);
  if (live && stores && warp == 0) store_choices(job.tasks, row, choice, finished[group_count][0].x);
  return choice;
}

// Prepares the operands of gate and up. With few rows each block routes its row by itself, which saves a launch.
template <bool routes>
__global__ void __launch_bounds__(32 * task_warps) spread_kernel(const __grid_constant__ SpreadJob job) {
  release_dependents();
  const int chosen = job.tasks.config.chosen;
  const int row = blockIdx.z;
  const int choice = blockIdx.y;
  const bool shared = choice == chosen;
  const OperandView& gate = job.gates[shared];
  const OperandView& up = job.ups[shared];
  const int first_group = blockIdx.x * task_warps + uniform_warp_index();
  NormGroup norm(job.norm, first_group);
  rehearse_and_run(job.tasks.rehearses, [&](bool live) {
    float4 values = norm.load(row);
    const float2 square_sums = load_square_sums(job.norm.square_sums, row, job.norm.width);
    const int place = job.tasks.place(row, choice);
    int expert = 0;
    if constexpr (routes) {
      if (!shared || blockIdx.x == 0)
        expert = __shfl_sync(whole_warp, route_together(job, row, shared, live).expert, choice);
    } else if (!shared) {
      expert = job.tasks.experts[row * chosen + choice];
    }
    const float divisor = inverse_rms(square_sums, job.norm.width, job.norm.epsilon);
    values = norm.weighted(values);
    for (int group = first_group; group < gate.group_count; group += gridDim.x * task_warps) {
      const int scale_offset = expert * gate.group_count * group_size;
      const OperandWriter gate_writer(gate, group, scale_offset);
      const OperandWriter up_writer(up, group, scale_offset);
      const NormGroup following(job.norm, group + gridDim.x * task_warps);
      const float4 next = following.load(row);
      gate_writer.write(place, values * divisor, live);
      if (up.values != gate.values) up_writer.write(place, values * divisor, live);
      values = following.weighted(next);
    }
  });
}

struct ActivateJob {
  Tasks tasks;
  ProductView gates[2], ups[2];
  OperandView downs[2];
};

__global__ void __launch_bounds__(32 * task_warps) activate_kernel(const __grid_constant__ ActivateJob job) {
  release_dependents();
  const int chosen = job.tasks.config.chosen;
  const int row = blockIdx.z;
  const int choice = blockIdx.y;
  const bool shared = choice == chosen;
  const int group = blockIdx.x * task_warps + uniform_warp_index();
  const OperandView& down = job.downs[shared];
  if (group >= down.group_count) return await_inputs();
  rehearse_and_run(job.tasks.rehearses, [&](bool live) {
    const int expert = live && !shared ? job.tasks.experts[row * chosen + choice] : 0;
    const int scale_offset = expert * down.group_count * group_size;
    const int place = job.tasks.place(row, choice);
    ProductPair<4> pair(job.gates[shared], job.ups[shared], group, scale_offset);
    const OperandWriter writer(down, group, scale_offset);
    pair.fetch(place);
    writer.write(place, pair.activated(), live);
  });
}

struct CombineJob {
  Mixture mixture;
  Norm norm;
  Operands operands;
  bool rehearses;
};

// A block to each group of each row, and a warp to each of its tasks, and then to each operand.
__global__ void __launch_bounds__(32 * (max_chosen + 1)) combine_kernel(const __grid_constant__ CombineJob job) {
  __shared__ float4 passes[2][max_chosen + 2][32];  // The residual, then the tasks.
  release_dependents();
  const Mixture& mixture = job.mixture;
  const int group = blockIdx.x;
  const int row = blockIdx.y;
  const int choice = uniform_warp_index();
  const bool shared = choice == mixture.chosen;
  const NormGroup norm(job.norm, group);
  const OperandWriter writer(job.operands.views[min(choice, max_siblings - 1)], group);
  rehearse_and_run(job.rehearses, [&](bool live) {
    auto& terms = passes[live];
    if (choice <= mixture.chosen) {
      const int index = row * mixture.chosen + choice;
      const int place = shared ? row : mixture.places != nullptr ? mixture.places[index] : index;
      const float weight = __ldcg(mixture.weights + index + row);
      const float4 residual = shared ? norm.load(row) : float4{};
      const int scale_offset = live && !shared ? mixture.experts[index] * mixture.routed.stride : 0;
      const ProductView& product = shared ? mixture.shared : mixture.routed;
      const FetchedRow<3> fetched = ProductReader(product, group).fetch<3>(place);
      terms[1 + choice][lane_index()] = ProductReader(product, group, scale_offset).finish(fetched) * weight;
      if (shared) terms[0][lane_index()] = residual;
    }
    __syncthreads();
    const bool writes = choice < job.operands.count;
    if (!shared && !writes) return;
    float4 total = terms[0][lane_index()];
    for (int i = 0; i <= mixture.chosen; ++i) total = total + terms[1 + i][lane_index()];
    if (writes) writer.write(row, norm.weighted(total), live);
    if (shared) norm.store(row, total, live);
  });
}

}  // namespace

Mixture run_experts(const Queue& queue, const Workspace& workspace, const ExpertConfig& config,
                    const CudaExperts& experts, int row_count, const Products& routing, const Norm& norm) {
  if (config.count > max_expert_groups * group_size || config.chosen > max_chosen) {
    fail("the CUDA back end takes at most {} experts, {} of them chosen", max_expert_groups * group_size, max_chosen);
  }
  const bool sorted = row_count > max_narrow_rows;
  const int capacity = routed_rows(config, row_count);
  const int rows[2] = {sorted ? capacity : row_count * config.chosen, row_count};
  auto* table = reinterpret_cast<int32_t*>(workspace.routing.data());
  int32_t* batch_experts = sorted ? table + 2 * capacity : table;
  const Tasks tasks = {config,
                       row_count,
                       table,
                       sorted ? table + capacity : nullptr,
                       reinterpret_cast<float*>(table + 3 * capacity),
                       queue.dependent_launch && !sorted};
  const Router router = {routing[0], routing[1]};
  const auto task = [&](const std::array<DeviceMatrix, 2>& matrices, const OperandView* operands, int shared) {
    NarrowTask result = {.matrix = matrices[shared], .operand = operands[shared], .row_count = rows[shared]};
    if (shared == 0) {
      result.experts = batch_experts;
      result.expert_rows = sorted ? narrow_rows : 1;
      result.experts_per_row = config.chosen;
    }
    return result;
  };
  const auto task_grid = [&](int group_count) {
    return Grid{dim3(divide_up(group_count, task_warps), config.chosen + 1, row_count), 32 * task_warps};
  };

  if (sorted) {
    const RouteJob job = {router, tasks, batch_experts, capacity / narrow_rows};
    launch(queue, route_kernel, {divide_up(row_count, task_warps), 32 * task_warps}, job);
    launch(queue, sort_kernel, {1, sort_threads}, job);
  }
  SpreadJob spread = {router, tasks, norm};
  std::span<std::byte> space = workspace.operands;
  for (int i = 0; i < 2; ++i) {
    spread.gates[i] = narrow_operand(experts.gates[i], rows[i], space);
    const bool alike = !experts.gates[i].shape.rotated() && !experts.ups[i].shape.rotated();
    spread.ups[i] = alike ? spread.gates[i] : narrow_operand(experts.ups[i], rows[i], space);
  }
  launch(queue, sorted ? spread_kernel<false> : spread_kernel<true>,
         task_grid(sorted ? 1 : spread.gates[0].group_count), spread);

  Products products;
  multiply_narrow(queue,
                  std::array{task(experts.gates, spread.gates, 0), task(experts.gates, spread.gates, 1),
                             task(experts.ups, spread.ups, 0), task(experts.ups, spread.ups, 1)},
                  sorted, workspace.products, products);

  ActivateJob activate = {tasks, {products[0], products[1]}, {products[2], products[3]}};
  space = workspace.operands;
  for (int i = 0; i < 2; ++i) activate.downs[i] = narrow_operand(experts.downs[i], rows[i], space);
  launch(queue, activate_kernel, task_grid(std::max(activate.downs[0].group_count, activate.downs[1].group_count)),
         activate);

  multiply_narrow(queue, std::array{task(experts.downs, activate.downs, 0), task(experts.downs, activate.downs, 1)},
                  sorted, workspace.products, products);
  return {config.chosen, tasks.experts, tasks.places, tasks.weights, products[0], products[1]};
}

void prepare_norm(const Queue& queue, int row_count, const Mixture& mixture, const Norm& norm,
                  const Operands& operands) {
  const bool wide = operands.row_scales != nullptr;
  launch(queue, combine_kernel,
         {dim3(divide_up(norm.width, group_size), row_count), 32 * std::max(mixture.chosen + 1, max_siblings)},
         CombineJob{mixture, norm, wide ? Operands{} : operands, queue.dependent_launch && mixture.places == nullptr});
  if (wide) prepare_norm(queue, row_count, ProductView{}, norm, operands);
}

}  // namespace pergola::cuda
