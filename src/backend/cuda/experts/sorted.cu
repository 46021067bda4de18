// Experts for a prefill: the choices are sorted by expert, and each expert's rows go through the fused kernel.
#include "backend/cuda/experts/routing.cuh"
#include "backend/cuda/matrix/fused.cuh"
#include "backend/cuda/wide_rows.cuh"

namespace pergola::cuda {
namespace {

constexpr int route_warps = 4;
constexpr int sort_threads = 1024;
constexpr int sort_blocks = 16;
static_assert(max_expert_groups * group_size <= RowOwner::expert_limit);

struct SortJob {
  Router router;
  Choices choices;
  int32_t* places;  // As in Mixture.
  RowOwner* owners;
  ExpertBatch* batches;
  int row_count, place_count, batch_count;
};

__global__ void route_kernel(const __grid_constant__ SortJob job) {
  release_dependents();
  await_inputs();
  const int row = blockIdx.x * route_warps + uniform_warp_index();
  if (row >= job.row_count) return;
  Logits logits = {};
#pragma unroll
  for (int group = 0; group < max_expert_groups; ++group) {
    if (group * group_size < job.choices.config.count)
      logits[group] = ProductReader(job.router.logits, group).read(row);
  }
  store_choices(job.choices, row, choose(logits, job.choices.config),
                ProductReader(job.router.shared_gate, 0).read(row).x);
}

// Every block counts all choices, and then places those of its own experts. The order within an expert is left to
// chance, and changes nothing.
__global__ void __launch_bounds__(sort_threads) sort_kernel(const __grid_constant__ SortJob job) {
  __shared__ int counts[RowOwner::expert_limit + 1];
  __shared__ int next_places[RowOwner::expert_limit];
  __shared__ int2 ends;
  release_dependents();
  const ExpertConfig& config = job.choices.config;
  const int choice_count = job.row_count * config.chosen;
  const int expert = threadIdx.x;
  if (expert <= config.count) counts[expert] = 0;
  __syncthreads();
  await_inputs();
#pragma unroll 8
  for (int i = threadIdx.x; i < choice_count; i += sort_threads) atomicAdd(&counts[job.choices.experts[i]], 1);
  __syncthreads();
  if (expert == config.count || (expert < config.count && expert % sort_blocks == blockIdx.x)) {
    int place = 0;
    int batch = 0;
    for (int i = 0; i < expert; ++i)
      place += round_up(counts[i], +expert_alignment), batch += divide_up(counts[i], +fused_tile);
    const int count = counts[expert];
    for (int first = 0; first < count; first += fused_tile)
      job.batches[batch++] = {expert, place + first, min(count - first, fused_tile)};
    for (int i = count; i % expert_alignment != 0; ++i) job.owners[place + i] = {RowOwner::padding};
    if (expert == config.count) {
      ends = {place, batch};
    } else {
      next_places[expert] = place;
    }
  }
  __syncthreads();
  const int thread = blockIdx.x * sort_threads + threadIdx.x;
  for (int i = ends.x + thread; i < job.place_count; i += sort_blocks * sort_threads)
    job.owners[i] = {RowOwner::padding};
  for (int i = ends.y + thread; i < job.batch_count; i += sort_blocks * sort_threads) job.batches[i] = {};
#pragma unroll 8
  for (int i = threadIdx.x; i < choice_count; i += sort_threads) {
    const int chosen = __ldcg(job.choices.experts + i);
    if (chosen % sort_blocks != blockIdx.x) continue;
    const int place = atomicAdd(&next_places[chosen], 1);
    job.places[i] = place;
    job.owners[place] = {i / config.chosen * RowOwner::expert_limit + chosen};
  }
}

// The experts' input, for sorted rows if there are `owners`.
struct InputSource : RowSource {
  Norm norm;
  const RowOwner* owners;

  __device__ int step_row(int row) const { return owners != nullptr ? owners[row].row() : row; }
  __device__ float row_factor(int row) const {
    return inverse_rms(norm.square_sums, step_row(row), norm.width, norm.epsilon);
  }

  template <bool wide>
  struct Reader {
    const InputSource& source;
    NormGroup group;
    float4 residual = {};

    __device__ Reader(const InputSource& input, int index, int) : source(input), group(input.norm, index) {}
    __device__ void fetch(int row) { residual = group.load(source.step_row(row)); }
    __device__ float4 finish(int, bool) const { return group.weighted(residual); }
  };
};

// Adds the experts' outputs to the residual, and starts its norm.
struct MixtureSource : RowSource {
  Mixture mixture;
  Norm norm;

  __device__ float row_factor(int row) const { return inverse_rms(norm.square_sums, row, norm.width, norm.epsilon); }

  template <bool wide>
  struct Reader {
    static constexpr int batch = 4;
    const Mixture& mixture;
    int index;
    NormGroup group;
    float4 residual = {};
    int place = 0, expert = 0;  // Lane i has those of choice i.
    float weight = 0;

    __device__ Reader(const MixtureSource& source, int group_index, int)
        : mixture(source.mixture), index(group_index), group(source.norm, group_index) {}
    __device__ void fetch(int row) {
      residual = group.load(row);
      const int choice = row * mixture.chosen + lane_index();
      if (lane_index() < mixture.chosen) place = mixture.places[choice], expert = mixture.experts[choice];
      if (lane_index() <= mixture.chosen) weight = mixture.weights[choice + row];
    }
    __device__ float4 finish(int row, bool live) const {
      const ProductReader shared(mixture.shared, index);
      float4 total =
          residual + shared.finish(shared.fetch<wide_batch>(row)) * __shfl_sync(whole_warp, weight, mixture.chosen);
#pragma unroll 1
      for (int first = 0; first < mixture.chosen; first += batch) {
        const auto of_choice = [&](auto value, int i) {
          return __shfl_sync(whole_warp, value, min(first + i, mixture.chosen - 1));
        };
        const auto reader = [&](int i) {
          return ProductReader(mixture.routed, index, of_choice(expert, i) * mixture.routed.stride);
        };
        const ProductReader readers[batch] = {reader(0), reader(1), reader(2), reader(3)};
        FetchedRow<wide_batch> fetched[batch];
#pragma unroll
        for (int i = 0; i < batch; ++i) fetched[i] = readers[i].fetch<wide_batch>(of_choice(place, i));
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          if (first + i < mixture.chosen) total = total + readers[i].finish(fetched[i]) * of_choice(weight, i);
        }
      }
      return group.store(row, total, live);
    }
  };
};

}  // namespace

Mixture run_sorted_experts(const Queue& queue, const ExpertsCall& call, const ExpertHook& hook) {
  const auto& [workspace, projector, config, experts, row_count, router, norm] = call;
  const int choice_count = row_count * config.chosen;
  const int place_count = routed_rows(config, row_count);
  const int batch_count = std::min(config.count, choice_count) + choice_count / fused_tile;
  std::span<std::byte> tables = workspace.routing;
  const SortJob job = {router,
                       take_choices(config, row_count, tables),
                       take<int32_t>(tables, choice_count),
                       take<RowOwner>(tables, place_count),
                       take<ExpertBatch>(tables, batch_count),
                       row_count,
                       place_count,
                       batch_count};
  launch(queue, route_kernel, {divide_up(row_count, route_warps), 32 * route_warps}, job);
  launch(queue, sort_kernel, {sort_blocks, sort_threads}, job);
  if (experts.cached)
    experts.cached->admit_in_passing(queue, &job.batches->expert, batch_count, sizeof(ExpertBatch) / sizeof(int32_t));

  // Index 1 is the shared expert's.
  const int rows[2] = {place_count, row_count};
  const RowOwner* owners[2] = {job.owners, nullptr};
  ProductView products[2][2];
  const auto multiply = [&]<size_t count>(const std::array<DeviceMatrix, count>(&matrices)[2], const auto& source_of) {
    std::span<std::byte> space = workspace.operands;
    std::array<FusedTask, 2 * count> tasks;
    Operands operands[2];
    for (int i = 0; i < 2; ++i) {
      // With bytes in the down projections too, a mixture's error would pass a tenth of its quantization's.
      operands[i] = projector.fused_operands(matrices[i], rows[i], count == 1, space, tables);
      prepare_wide(queue, rows[i], operands[i].views[0].group_count, source_of(i), operands[i], owners[i]);
      for (size_t j = 0; j < count; ++j) {
        tasks[i * count + j] = {matrices[i][j], operands[i].of_matrix(j), rows[i], i == 0 ? job.batches : nullptr,
                                batch_count,    &products[i][j]};
      }
    }
    multiply_fused(queue, tasks, workspace.products, workspace.scratch);
    for (size_t i = 0; i < tasks.size(); ++i)
      tasks[i].product->row_scales = operands[i / count].row_scales_of_matrix(i % count);
  };
  multiply.operator()<2>({{experts.gates[0], experts.ups[0]}, {experts.gates[1], experts.ups[1]}},
                         [&](int i) { return InputSource{{}, norm, owners[i]}; });
  const auto mixture = [&](int matrix) {
    return Mixture{config.chosen,       job.choices.experts, job.places,
                   job.choices.weights, products[0][matrix], products[1][matrix]};
  };
  hook(mixture(0), mixture(1));
  multiply.operator()<1>({{experts.downs[0]}, {experts.downs[1]}},
                         [&](int i) { return ActivationSource{{}, products[i][0], products[i][1]}; });
  return mixture(0);
}

void prepare_sorted_norm(const Queue& queue, int row_count, const Mixture& mixture, const Norm& norm,
                         const Operands& operands) {
  prepare_wide(queue, row_count, divide_up(norm.width, group_size), MixtureSource{{}, mixture, norm}, operands);
}

}  // namespace pergola::cuda
