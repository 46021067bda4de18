#include <algorithm>
#include <array>
#include <bit>

#include "backend/cuda/matrix/formats.cuh"
#include "backend/cuda/matrix/narrow_job.cuh"
#include "core/error.h"

namespace pergola::cuda {
namespace {

// These were chosen by measurement on an H100.

// With bulk copies, a warp keeps so many bytes under way. More would queue in front of the few that the small kernels
// between two products wait for.
constexpr int ring_target_bytes = 4096;

// From here on, a second block on each multiprocessor gains more than its extra parts cost.
constexpr size_t large_weight_count = 60'000'000;
// Or from half of that, if they are no more than a norm fetches at once.
constexpr int cheap_part_count = 13;
// Longer products hold the next kernel back, so that its first loads do not delay the kernel before them.
constexpr int short_input_count = 2048;

NarrowJob describe(const Queue& queue, const NarrowTask& task) {
  const PackedShape& shape = task.matrix.shape;
  NarrowJob job = {};
  job.weights = task.matrix.weights;
  job.grid = task.matrix.grid;
  job.operand = task.operand.values;
  job.group_scales = task.operand.group_scales;
  job.experts = task.experts;
  job.experts_settled = task.experts_settled;
  job.groups = task.groups;
  job.expert_bytes = task.matrix.stack_stride();
  job.hash = codebook_hash(shape.codebook);
  job.format = format_number(shape);
  job.grid_bytes = grid_bytes(shape.type);
  job.unit_count = shape.unit_count();
  job.tile_count = task.groups != nullptr ? task.group_count * (group_size / tile_outputs) : shape.tile_count();
  job.stage_count = job.early_stages = ring_stages(shape.unit_bytes());
  if (queue.bulk_copies) {
    const int room =
        (std::min(queue.shared_bytes_limit, 112 << 10) - ring_barrier_bytes - job.grid_bytes) / narrow_warps;
    const int wanted = std::clamp(ring_target_bytes / shape.unit_bytes(), 1, max_ring_stages);
    job.stage_count = std::min(std::max(wanted, 2), room / shape.unit_bytes());
    job.early_stages = task.experts == nullptr ? wanted : job.stage_count;
  }
  job.stored_tiles = shape.tile_count();
  job.team_shift = std::bit_width(static_cast<unsigned>(std::min(job.tile_count, narrow_warps) - 1));
  job.strip_count = divide_up(job.tile_count, 1 << job.team_shift);
  job.batch_rows = task.experts != nullptr ? 1 : narrow_rows;
  job.row_count = task.row_count;
  job.row_capacity = task.operand.row_capacity;
  job.stride = round_up(job.tile_count * tile_outputs, group_size);
  return job;
}

int teams_per_block(const NarrowJob& job) { return narrow_warps >> job.team_shift; }

int shared_bytes_of(const NarrowJob& job, const PackedShape& shape) {
  return ring_barrier_bytes + job.grid_bytes + narrow_warps * job.stage_count * shape.unit_bytes();
}

int block_budget(const Queue& queue, std::span<const NarrowTask> tasks, std::span<const NarrowJob> jobs) {
  size_t weights = 0;
  bool two_fit = 2 * queue.multiprocessor_count <= max_narrow_blocks;
  for (size_t i = 0; i < tasks.size(); ++i) {
    const PackedShape& shape = tasks[i].matrix.shape;
    weights += static_cast<size_t>(shape.outputs) * shape.inputs;
    two_fit &= 2 * shared_bytes_of(jobs[i], shape) + 1024 <= queue.shared_bytes_limit;
  }
  const bool cheap = tasks.size() == 1 && 2 * queue.multiprocessor_count / jobs[0].strip_count <= cheap_part_count;
  const int each = two_fit && weights > large_weight_count / (cheap ? 2 : 1) ? 2 : 1;
  return std::min(each * queue.multiprocessor_count, +max_narrow_blocks);
}

// Hands out the card's blocks so that the longest range is as short as can be.
void share_card(const Queue& queue, std::span<const NarrowTask> tasks, std::span<NarrowJob> jobs) {
  const auto copies = [&](size_t i) { return std::max(tasks[i].experts_per_row, 1); };
  const auto work = [&](size_t i) { return jobs[i].strip_count * jobs[i].unit_count; };
  // Decoding takes much the same time for any number of bits, and fetching adds to it.
  const auto unit_cost = [&](size_t i) {
    const PackedShape& shape = tasks[i].matrix.shape;
    return 1024 * shape.unit_groups() + shape.unit_bytes() * 3 / 8;
  };
  const auto duration = [&](size_t i) {
    return static_cast<double>(work(i)) / (jobs[i].batch_blocks * teams_per_block(jobs[i])) * unit_cost(i);
  };
  int free_blocks = block_budget(queue, tasks, jobs);
  for (size_t i = 0; i < jobs.size(); ++i) {
    jobs[i].batch_blocks = 1;
    free_blocks -= copies(i);
  }
  while (true) {
    size_t slowest = 0;
    for (size_t i = 1; i < jobs.size(); ++i) slowest = duration(i) > duration(slowest) ? i : slowest;
    if (free_blocks < copies(slowest) || duration(slowest) <= unit_cost(slowest)) break;
    ++jobs[slowest].batch_blocks;
    free_blocks -= copies(slowest);
  }
  for (size_t i = 0; i < jobs.size(); ++i) {
    // Fewer teams that end just as soon leave fewer parts to add.
    const int longest = divide_up(work(i), jobs[i].batch_blocks * teams_per_block(jobs[i]));
    jobs[i].team_count = divide_up(work(i), longest);
  }
}

int count_parts(const NarrowJob& job) {
  const unsigned work = job.strip_count * job.unit_count;
  unsigned parts = 1;
  for (unsigned unit = 0; unit < work; unit += job.unit_count) {
    const unsigned last = team_of_unit(unit + job.unit_count - 1, work, job.team_count);
    parts = std::max(parts, last + 1 - team_of_unit(unit, work, job.team_count));
  }
  return static_cast<int>(parts);
}

}  // namespace

void multiply_narrow(const Queue& queue, std::span<const NarrowTask> tasks, std::span<std::byte> sums,
                     std::span<ProductView> products) {
  // Whatever follows a product that waits for its experts may then read them at once.
  const bool awaits_experts = tasks[0].experts != nullptr && !tasks[0].experts_settled;
  NarrowLaunch launch = {.releases_late = awaits_experts || tasks[0].matrix.shape.inputs > short_input_count};
  const std::span<NarrowJob> jobs(launch.jobs, tasks.size());
  for (size_t i = 0; i < tasks.size(); ++i) jobs[i] = describe(queue, tasks[i]);
  share_card(queue, tasks, jobs);

  int block_count = 0;
  int shared_bytes = 0;
  int batch_rows = 0;
  for (size_t i = 0; i < tasks.size(); ++i) {
    NarrowJob& job = jobs[i];
    const DeviceMatrix& matrix = tasks[i].matrix;
    job.batch_blocks = divide_up(job.team_count, teams_per_block(job));
    job.end_block = block_count += job.batch_blocks * divide_up(job.row_count, job.batch_rows);
    job.part_count = count_parts(job);
    job.part_stride = job.row_count * job.stride;
    job.sums = reinterpret_cast<float*>(sums.data());
    const size_t bytes = static_cast<size_t>(job.part_count) * job.part_stride * sizeof(float);
    if (bytes > sums.size()) fail("the workspace is too small for a product of {} outputs", matrix.shape.outputs);
    sums = sums.subspan(bytes);
    shared_bytes = std::max(shared_bytes, shared_bytes_of(job, matrix.shape));
    batch_rows = std::max(batch_rows, std::min(job.batch_rows, job.row_count));
    products[i] = {.sums = job.sums,
                   .stride = job.stride,
                   .part_count = job.part_count,
                   .part_stride = job.part_stride,
                   .output_count = job.groups != nullptr ? job.stride : matrix.shape.outputs,
                   .output_scales = matrix.output_scales};
  }
  // Blocks start wherever there is room first. Two on one multiprocessor would take twice as long as all the others.
  if (block_count <= queue.multiprocessor_count) shared_bytes = std::max(shared_bytes, queue.shared_bytes_limit / 2);
  (batch_rows <= 8 ? launch_narrow_8 : launch_narrow_16)(queue, {block_count, narrow_warps * 32, shared_bytes}, launch);
}

}  // namespace pergola::cuda
