#include "model/model.h"

#include <algorithm>
#include <utility>

namespace pergola {
namespace {

// The keys and values of a chain lie in their places already.
bool moves_cache(const Run& run) { return !run.accepted.empty() && run.accepted.back() + 1U != run.accepted.size(); }

int trunk_parts(const Step& step) {
  if (step.kind == StepKind::settle) return Program::settle_cache | Program::settle_states;
  if (step.kind == StepKind::prefill) return Program::trunk;
  // Trees always settle, so that each size of them has one recording.
  const bool settles = step.rows.size() > step.runs.size() || std::ranges::any_of(step.runs, moves_cache);
  return Program::trunk | (settles ? Program::settle_cache : 0);
}

}  // namespace

Model::Model(ModelFiles files, std::span<const Placement> placements, const PoolShape& pools, int token_count)
    : files_(std::move(files)),
      pools_(pools),
      // Beside a prefill on the CPU, the embedding costs nothing.
      embedding_(files_.trunk->matrix("embed_tokens"),
                 placements.front().backend.kind == DeviceKind::cpu ? 1 : placements.front().backend.thread_count) {
  for (const Placement& placement : placements) {
    stages_.push_back(std::make_unique<Stage>(files_, placement, pools, token_count));
  }
}

bool Model::is_recurrent() const { return std::ranges::count(config().layers, Mixer::delta) > 0; }

std::vector<size_t> Model::allocated_bytes() const {
  std::vector<size_t> bytes;
  bytes.reserve(stages_.size());
  for (const auto& stage : stages_) bytes.push_back(stage->backend().allocated_bytes());
  return bytes;
}

void Model::run_trunk(const Step& step, std::span<const RowInput> inputs) {
  if (step.runs.empty()) {
    run_on_last(step, inputs, Program::score);
    return;
  }
  const bool fills_draft_cache = pools_.mtp && step.kind == StepKind::prefill;
  // Only the first stage is given the embeddings, which the MTP layer needs.
  const bool fills_at_once = fills_draft_cache && stages_.size() == 1;
  const int parts = trunk_parts(step);
  const int last_parts = (step.outputs.empty() ? 0 : Program::score) | (fills_at_once ? Program::fill_draft_cache : 0);
  const Step inner{.kind = step.kind, .runs = step.runs, .rows = step.rows};

  const Stage* previous = nullptr;
  for (const auto& stage : stages_) {
    const bool is_last = stage->layout().has_head;
    const std::span<float> rows = stage->backend().begin(is_last ? step : inner);
    if (previous == nullptr) {
      embedding_.fill(inputs, rows);
    } else if (!step.rows.empty()) {
      std::ranges::copy(previous->backend().emitted(), rows.begin());
    }
    stage->run(parts | (is_last ? last_parts : 0));
    previous = stage.get();
  }
  if (fills_draft_cache && !fills_at_once) run_on_last(step, inputs, Program::fill_draft_cache);
}

void Model::run_draft(const Step& step, std::span<const RowInput> inputs) {
  run_on_last(step, inputs, step.outputs.empty() ? Program::fill_draft_cache : Program::draft | Program::score);
}

void Model::run_on_last(const Step& step, std::span<const RowInput> inputs, int parts) {
  embedding_.fill(inputs, last().backend().begin(step));
  last().run(parts);
}

void Model::wait() {
  for (const auto& stage : stages_) stage->backend().wait();
}

Record Model::page(int index) const {
  Record record;
  for (const auto& stage : stages_) record.append(stage->page(index));
  return record;
}

Record Model::cell(int index) const {
  Record record;
  record.append(last().cell(index));
  return record;
}

Record Model::slot_state(int slot, int last_cell) const {
  Record record;
  for (const auto& stage : stages_) record.append(stage->state(slot));
  record.append(last().cell(last_cell));
  return record;
}

Record Model::snapshot_state(int snapshot) const {
  return slot_state(pools_.slot_count + snapshot, pools_.snapshot_cell(snapshot));
}

}  // namespace pergola
