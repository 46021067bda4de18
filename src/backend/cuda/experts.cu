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

  __device__ int place(int row, int choice) const {
    if (choice == config.chosen) return row;
    return places != nullptr ? places[row * config.chosen + choice] : row * config.chosen + choice;
  }
};

struct Router {
  ProductView logits, shared_gate;
};

// Routes a row with a whole warp, and returns lane i's choice i. If `stores`, it also records the choices and weights.
__device__ int route(const Router& router, const Tasks& tasks, int row, bool stores) {
  const int lane = lane_index();
  const ProductReader gate(router.shared_gate, 0);
  float4 sums[max_expert_groups] = {};
#pragma unroll
  for (int group = 0; group < max_expert_groups; ++group) {
    if (group * group_size < tasks.config.count) sums[group] = ProductReader(router.logits, group).gather(row);
  }
  const float4 gate_sums = stores ? gate.gather(row) : float4{};
  const float scale = ProductReader(router.logits, 0).row_scale(row);

  // Logits as integers of the same order, so that one instruction finds a warp's greatest.
  const auto reorder = [](int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
  int keys[4 * max_expert_groups];
#pragma unroll
  for (int group = 0; group < max_expert_groups; ++group) {
    float4 four = {};
    if (group * group_size < tasks.config.count) four = ProductReader(router.logits, group).finish(sums[group], scale);
    const float logits[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      keys[4 * group + i] =
          group * group_size + 4 * lane + i < tasks.config.count ? reorder(__float_as_int(logits[i])) : INT_MIN;
    }
  }
  int expert = 0;
  float logit = -INFINITY;
  for (int choice = 0; choice < tasks.config.chosen; ++choice) {
    int best = keys[0];
    int index = 0;
#pragma unroll
    for (int i = 1; i < 4 * max_expert_groups; ++i) {
      if (keys[i] > best) best = keys[i], index = i;
    }
    const int greatest = __reduce_max_sync(whole_warp, best);
    const int mine = index / 4 * group_size + 4 * lane + index % 4;
    const int winner = __reduce_min_sync(whole_warp, best == greatest ? mine : INT_MAX);
#pragma unroll
    for (int i = 0; i < 4 * max_expert_groups; ++i) keys[i] = winner == mine && i == index ? INT_MIN : keys[i];
    if (lane == choice) expert = winner, logit = __int_as_float(reorder(greatest));
  }
  if (stores) {
    const float share = __expf(logit - __shfl_sync(whole_warp, logit, 0));
    const float weight = share / warp_sum(share);
    const float shared_weight = sigmoid(gate.finish(gate_sums, gate.row_scale(row)).x);
    float* weights = tasks.weights + row * (tasks.config.chosen + 1);
    if (lane < tasks.config.chosen) tasks.experts[row * tasks.config.chosen + lane] = expert, weights[lane] = weight;
    if (lane == 0) weights[tasks.config.chosen] = shared_weight;
  }
  return expert;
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
  const int row = blockIdx.x * task_warps + warp_index();
  if (row < job.tasks.row_count) route(job.router, job.tasks, row, true);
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

// Prepares the operands of gate and up. With few rows each warp routes its row by itself, which saves a launch.
template <bool routes>
__global__ void __launch_bounds__(32 * task_warps) spread_kernel(const __grid_constant__ SpreadJob job) {
  release_dependents();
  const int chosen = job.tasks.config.chosen;
  const int row = blockIdx.z;
  const int choice = blockIdx.y;
  const bool shared = choice == chosen;
  const OperandView& gate = job.gates[shared];
  const OperandView& up = job.ups[shared];
  await_inputs();
  int expert = 0;
  if (!routes && !shared) expert = job.tasks.experts[row * chosen + choice];
  const int place = job.tasks.place(row, choice);
  for (int group = blockIdx.x * task_warps + warp_index(); group < gate.group_count; group += gridDim.x * task_warps) {
    const float4 values = NormGroup(job.norm, group).finished(row);
    if (routes && (!shared || group == 0)) {
      const int choices = route(job.router, job.tasks, row, shared);
      expert = shared ? 0 : __shfl_sync(whole_warp, choices, choice);
    }
    const int scale_offset = expert * gate.group_count * group_size;
    const OperandWriter gate_writer(gate, group, scale_offset);
    const OperandWriter up_writer(up, group, scale_offset);
    gate_writer.write(place, values);
    if (up.values != gate.values) up_writer.write(place, values);
  }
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
  const int group = blockIdx.x * task_warps + warp_index();
  const OperandView& down = job.downs[shared];
  await_inputs();
  if (group >= down.group_count) return;
  const int scale_offset = shared ? 0 : job.tasks.experts[row * chosen + choice] * down.group_count * group_size;
  const int place = job.tasks.place(row, choice);
  ProductPair pair(job.gates[shared], job.ups[shared], group, scale_offset);
  const OperandWriter writer(down, group, scale_offset);
  pair.fetch(place);
  writer.write(place, pair.activated());
}

struct CombineJob {
  Mixture mixture;
  Norm norm;
  Operands operands;
};

// A block to each group of each row, and a warp to each of its tasks.
__global__ void __launch_bounds__(32 * (max_chosen + 1)) combine_kernel(const __grid_constant__ CombineJob job) {
  __shared__ float4 terms[max_chosen + 1][32];
  release_dependents();
  const Mixture& mixture = job.mixture;
  const int group = blockIdx.x;
  const int row = blockIdx.y;
  const int choice = warp_index();
  const bool shared = choice == mixture.chosen;
  const NormGroup norm(job.norm, group);
  const OperandWriters writers(job.operands, group);
  await_inputs();
  const int index = row * mixture.chosen + choice;
  const int place = shared ? row : mixture.places != nullptr ? mixture.places[index] : index;
  const float weight = mixture.weights[index + row];
  float4 total = shared ? norm.load(row) : float4{};
  const ProductReader reader(shared ? mixture.shared : mixture.routed, group,
                             shared ? 0 : mixture.experts[index] * mixture.routed.stride);
  terms[choice][lane_index()] = reader.finish(reader.gather(place), weight);
  __syncthreads();
  if (!shared) return;
  for (int i = 0; i <= mixture.chosen; ++i) total = total + terms[i][lane_index()];
  writers.write(row, norm.store(row, total));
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
  const Tasks tasks = {config, row_count, table, sorted ? table + capacity : nullptr,
                       reinterpret_cast<float*>(table + 3 * capacity)};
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
  launch(queue, combine_kernel, {dim3(divide_up(norm.width, group_size), row_count), 32 * (mixture.chosen + 1)},
         CombineJob{mixture, norm, wide ? Operands{} : operands});
  if (wide) prepare_norm(queue, row_count, ProductView{}, norm, operands);
}

}  // namespace pergola::cuda
