#include <algorithm>

#include "backend/cuda/step_feed.cuh"
#include "core/error.h"

namespace pergola::cuda {
namespace {

constexpr int feed_threads = 256;

struct Transfer {
  const uint4* source;
  uint4* destination;
  uint4* second_destination;  // May be null.
  int count;
};

struct FeedJob {
  Transfer transfers[4];
  const int2* page_updates;  // (index, page)
  int32_t* page_table;
  int update_count;
};

// Each transfer has its own blocks, so that their trips over the bus overlap.
__global__ void feed_kernel(const __grid_constant__ FeedJob job) {
  await_inputs();
  const int first = blockIdx.x * feed_threads + threadIdx.x;
  const int stride = gridDim.x * feed_threads;
  if (blockIdx.y == 4) {
    for (int i = first; i < job.update_count; i += stride)
      job.page_table[job.page_updates[i].x] = job.page_updates[i].y;
    return;
  }
  const Transfer& transfer = job.transfers[blockIdx.y];
  for (int i = first; i < transfer.count; i += stride) {
    const uint4 value = transfer.source[i];
    transfer.destination[i] = value;
    if (transfer.second_destination != nullptr) transfer.second_destination[i] = value;
  }
}

Transfer transfer_of(const std::byte* source, std::byte* destination, size_t bytes, std::byte* second = nullptr) {
  return {reinterpret_cast<const uint4*>(source), reinterpret_cast<uint4*>(destination),
          reinterpret_cast<uint4*>(second), static_cast<int>(divide_up(bytes, sizeof(uint4)))};
}

}  // namespace

StepFeed::StepFeed(const Card& card, const WorkspaceShape& shape, const Workspace& workspace, bool sends_rows)
    : card_(card),
      shape_(shape),
      workspace_(workspace),
      sends_rows_(sends_rows),
      header_(reinterpret_cast<const StepHeader*>(workspace.step.data())),
      updates_offset_(workspace.step.size()),
      embeddings_offset_(round_up(updates_offset_ + 2 * workspace.page_table.size(), allocation_alignment)),
      staging_(card, embeddings_offset_ + (sends_rows ? workspace.residual.size() : 0)),
      page_table_(workspace.page_table.size() / sizeof(int32_t)) {
  view_.runs = header_->runs;
  view_.rows = reinterpret_cast<const DeviceRow*>(header_ + 1);
  view_.page_table = reinterpret_cast<const int32_t*>(workspace.page_table.data());
  view_.pages_per_slot = pages_per_slot(shape);
}

std::span<float> StepFeed::describe(const Step& step) {
  const size_t row_limit = step.kind == StepKind::prefill ? max_step_rows(shape_) : max_decode_rows;
  if (step.rows.size() > row_limit || step.runs.size() > max_decode_rows || step.outputs.size() > max_decode_rows ||
      step.vocabulary_groups.size() > max_vocabulary_groups) {
    fail("a step of {} rows and {} outputs is larger than the workspace", step.rows.size(), step.outputs.size());
  }
  staged_ = staging_.next();
  view_.kind = step.kind;
  view_.run_count = static_cast<int>(step.runs.size());
  view_.row_count = static_cast<int>(step.rows.size());
  view_.prefill_length = step.kind == StepKind::prefill ? step.runs.front().length : 0;
  output_count_ = step.outputs.size();
  group_count_ = step.vocabulary_groups.size();
  update_count_ = 0;
  auto* header = reinterpret_cast<StepHeader*>(staged_);
  std::ranges::copy(step.outputs, header->outputs);
  std::ranges::copy(step.vocabulary_groups, header->vocabulary_groups);
  for (int i = 0; i < view_.run_count; ++i) describe_run(step, i);
  return host_rows();
}

void StepFeed::describe_run(const Step& step, int index) {
  const Run& run = step.runs[index];
  if (run.row_count == 0 && step.kind != StepKind::settle) fail("a run of a step has no rows");
  auto* header = reinterpret_cast<StepHeader*>(staged_);
  header->runs[index] = {
      run.slot, run.first_row, run.row_count, run.length, {}, static_cast<int>(run.accepted.size()), run.state_target};
  std::ranges::copy(run.accepted, header->runs[index].accepted);

  DeviceRow* rows = reinterpret_cast<DeviceRow*>(header + 1) + run.first_row;
  for (int i = 0; i < run.row_count; ++i) {
    const Row& row = step.rows[run.first_row + i];
    const int parent = step.kind == StepKind::prefill ? i - 1 : row.parent;
    const uint32_t own_bit = step.kind == StepKind::prefill ? 0 : 1U << i;
    rows[i] = {{row.rotary_position[0], row.rotary_position[1], row.rotary_position[2]},
               row.state_source,
               index,
               parent,
               parent < 0 ? 0 : rows[parent].depth + 1,
               parent < 0 ? own_bit : rows[parent].ancestors | own_bit};
  }

  auto* updates = reinterpret_cast<int2*>(staged_ + updates_offset_);
  const int page_count = std::min(static_cast<int>(run.pages.size()), view_.pages_per_slot);
  for (int i = 0; i < page_count; ++i) {
    const int place = run.slot * view_.pages_per_slot + i;
    if (std::exchange(page_table_[place], run.pages[i]) != run.pages[i])
      updates[update_count_++] = {place, run.pages[i]};
  }
}

std::span<float> StepFeed::host_rows() const {
  return {reinterpret_cast<float*>(sends_rows_ ? staged_ + embeddings_offset_ : workspace_.residual.data()),
          static_cast<size_t>(view_.row_count) * shape_.config.hidden_size};
}

void StepFeed::send() {
  const Queue& queue = card_.select();
  const auto part = [&](size_t offset, size_t bytes) {
    return transfer_of(staged_ + offset, workspace_.step.data() + offset, bytes);
  };
  const FeedJob job = {
      {transfer_of(staged_ + embeddings_offset_, workspace_.residual.data(), sends_rows_ ? host_rows().size_bytes() : 0,
                   view_.row_count <= max_narrow_rows ? workspace_.embeddings.data() : nullptr),
       part(0, view_.run_count * sizeof(DeviceRun)),
       part(offsetof(StepHeader, outputs), (max_decode_rows + group_count_) * sizeof(int32_t)),
       part(sizeof(StepHeader), view_.row_count * sizeof(DeviceRow))},
      reinterpret_cast<const int2*>(staged_ + updates_offset_),
      reinterpret_cast<int32_t*>(workspace_.page_table.data()),
      std::exchange(update_count_, 0)};
  const int blocks = std::clamp(divide_up(job.transfers[0].count, feed_threads), 1, queue.multiprocessor_count);
  queue.fenced = true;
  launch(queue, feed_kernel, {dim3(blocks, 5), feed_threads}, job);
  queue.fenced = true;
}

const float* StepFeed::embeddings() {
  if (view_.row_count <= max_narrow_rows) return reinterpret_cast<const float*>(workspace_.embeddings.data());
  send();
  return reinterpret_cast<const float*>(workspace_.residual.data());
}

}  // namespace pergola::cuda
