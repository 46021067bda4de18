// Experts for few rows. A row has a task for each choice and one for the shared expert. Each choice is a batch of its
// own, which needs no sorting, and whose result cannot depend on other rows.
#include "backend/cuda/experts/routing.cuh"

namespace pergola::cuda {
namespace {

constexpr int task_warps = 4;

struct Tasks : Choices {
  bool rehearses;

  __device__ int place(int row, int choice) const {
    return choice == config.chosen ? row : row * config.chosen + choice;
  }
};

// A stack of EXL3 scales, if the experts have them.
struct ExpertScales {
  const __half* values;
  int count;  // For each expert.
};

// In this and the next kernel, a block's warps take the groups of one task, and index 1 is the shared expert's.
struct SpreadJob {
  Router router;
  Tasks tasks;
  Norm norm;
  OperandView gates[2], ups[2];
  ExpertScales later_scales[task_warps];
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

// Prepares the operands of gate and up. Each block routes its row by itself, which saves a launch.
__global__ void __launch_bounds__(32 * task_warps, 1) spread_kernel(const __grid_constant__ SpreadJob job) {
  release_dependents();
  const int chosen = job.tasks.config.chosen;
  const int row = blockIdx.z;
  const int choice = blockIdx.y;
  const bool shared = choice == chosen;
  const OperandView& gate = job.gates[shared];
  const OperandView& up = job.ups[shared];
  const int group = blockIdx.x * task_warps + uniform_warp_index();
  const NormGroup norm(job.norm, group);
  rehearse_and_run(job.tasks.rehearses, [&](bool live) {
    const float4 residual = norm.load(row);
    const float2 square_sums = load_square_sums(job.norm.square_sums, row, job.norm.width);
    Choice own = {};
    if (!shared || blockIdx.x == 0) own = route_together(job, row, shared, live);
    const int expert = shared ? 0 : __shfl_sync(whole_warp, own.expert, choice);
    if (const ExpertScales& later = job.later_scales[warp_index()]; !shared) {
      // The kernels after the products would otherwise wait for memory.
      const int index = (blockIdx.x * 32 + lane_index()) * line_bytes / sizeof(__half);
      if (index < later.count) prefetch(later.values + expert * later.count + index);
    }
    if (group >= gate.group_count) return;
    const int scale_offset = expert * gate.group_count * group_size;
    const OperandWriter gate_writer(gate, group, scale_offset);
    const OperandWriter up_writer(up, group, scale_offset);
    const float4 values = norm.weighted(residual) * inverse_rms(square_sums, job.norm.width, job.norm.epsilon);
    gate_writer.write(job.tasks.place(row, choice), values, live);
    if (up.values != gate.values) up_writer.write(job.tasks.place(row, choice), values, live);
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
  // The choices were made before the last product let this kernel start.
  const int expert = shared ? 0 : __ldcg(job.tasks.experts + row * chosen + choice);
  const int scale_offset = expert * down.group_count * group_size;
  const int place = job.tasks.place(row, choice);
  ProductPair<4> pair(job.gates[shared], job.ups[shared], group, scale_offset);
  const OperandWriter writer(down, group, scale_offset);
  rehearse_and_run(job.tasks.rehearses, [&](bool live) {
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
  const int index = row * mixture.chosen + min(choice, mixture.chosen);
  const float weight = __ldcg(mixture.weights + index + row);
  const int expert = choice < mixture.chosen ? __ldcg(mixture.experts + index) : 0;
  const ProductReader reader(shared ? mixture.shared : mixture.routed, group, expert * mixture.routed.stride);
  rehearse_and_run(job.rehearses, [&](bool live) {
    auto& terms = passes[live];
    if (choice <= mixture.chosen) {
      const float4 residual = shared ? norm.load(row) : float4{};
      terms[1 + choice][lane_index()] = reader.finish(reader.fetch<3>(shared ? row : index)) * weight;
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

Mixture run_experts(const Queue& queue, const ExpertsCall& call) {
  const auto& [workspace, projector, config, experts, row_count, router, norm] = call;
  const int rows[2] = {row_count * config.chosen, row_count};
  std::span<std::byte> space = workspace.routing;
  const Tasks tasks = {take_choices(config, row_count, space), queue.dependent_launch};
  const int32_t* stack_places = tasks.experts;
  const auto task = [&](const std::array<DeviceMatrix, 2>& matrices, const OperandView* operands, int shared) {
    NarrowTask result = {.matrix = matrices[shared], .operand = operands[shared], .row_count = rows[shared]};
    if (shared == 0) result.experts = stack_places, result.experts_per_row = config.chosen;
    result.experts_settled = &matrices == &experts.downs;
    return result;
  };
  const auto task_grid = [&](int group_count) {
    return Grid{dim3(divide_up(group_count, task_warps), config.chosen + 1, row_count), 32 * task_warps};
  };

  const auto outputs_of = [](const DeviceMatrix& matrix) {
    return ExpertScales{matrix.output_scales, matrix.shape.output_scale_count()};
  };
  const DeviceMatrix& down = experts.downs[0];
  SpreadJob spread = {.router = router,
                      .tasks = tasks,
                      .norm = norm,
                      .later_scales = {outputs_of(experts.gates[0]),
                                       outputs_of(experts.ups[0]),
                                       outputs_of(down),
                                       {down.input_scales, down.shape.input_scale_count()}}};
  space = workspace.operands;
  for (int i = 0; i < 2; ++i) {
    spread.gates[i] = narrow_operand(experts.gates[i], rows[i], space);
    const bool alike = !experts.gates[i].shape.rotated() && !experts.ups[i].shape.rotated();
    spread.ups[i] = alike ? spread.gates[i] : narrow_operand(experts.ups[i], rows[i], space);
  }
  launch(queue, spread_kernel, task_grid(spread.gates[0].group_count), spread);
  if (experts.cached) stack_places = experts.cached->admit(queue, tasks.experts, rows[0]);

  Products products;
  multiply_narrow(queue,
                  std::array{task(experts.gates, spread.gates, 0), task(experts.gates, spread.gates, 1),
                             task(experts.ups, spread.ups, 0), task(experts.ups, spread.ups, 1)},
                  workspace.products, products);

  ActivateJob activate = {tasks, {products[0], products[1]}, {products[2], products[3]}};
  space = workspace.operands;
  for (int i = 0; i < 2; ++i) activate.downs[i] = narrow_operand(experts.downs[i], rows[i], space);
  launch(queue, activate_kernel, task_grid(std::max(activate.downs[0].group_count, activate.downs[1].group_count)),
         activate);

  multiply_narrow(queue, std::array{task(experts.downs, activate.downs, 0), task(experts.downs, activate.downs, 1)},
                  workspace.products, products);
  return {config.chosen, tasks.experts, nullptr, tasks.weights, products[0], products[1]};
}

void prepare_norm(const Queue& queue, int row_count, const Mixture& mixture, const Norm& norm,
                  const Operands& operands) {
  if (mixture.places != nullptr) return prepare_sorted_norm(queue, row_count, mixture, norm, operands);
  launch(queue, combine_kernel,
         {dim3(divide_up(norm.width, group_size), row_count), 32 * std::max(mixture.chosen + 1, max_siblings)},
         CombineJob{mixture, norm, operands, queue.dependent_launch});
}

}  // namespace pergola::cuda
