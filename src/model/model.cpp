#include "model/model.h"

#include <algorithm>
#include <utility>

namespace pergola {
namespace {

// The keys and values of a chain lie in their places already.
bool moves_cache(const Run& run) { return !run.accepted.empty() && run.accepted.back() + 1U != run.accepted.size(); }

// Trees always settle, so that each size of them has one recording.
bool settles_cache(const Step& step) {
  return step.kind == StepKind::decode &&
         (step.rows.size() > step.runs.size() || std::ranges::any_of(step.runs, moves_cache));
}

Step without_outputs(const Step& step) { return {.kind = step.kind, .runs = step.runs, .rows = step.rows}; }

bool has_gpu(std::span<const Placement> placements) {
  return std::ranges::any_of(placements,
                             [](const Placement& placement) { return placement.backend.kind == DeviceKind::cuda; });
}

}  // namespace

Model::Model(ModelFiles files, std::span<const Placement> placements, const PoolShape& pools, int token_count)
    : files_(std::move(files)),
      pools_(pools),
      // Beside a prefill on the CPU, the embedding costs nothing.
      embedding_(files_.trunk->matrix("embed_tokens"),
                 has_gpu(placements) ? placements.front().backend.thread_count : 1) {
  for (const Placement& placement : placements) {
    stages_.push_back(std::make_unique<Stage>(files_, placement, pools, token_count));
  }
  if (placements.front().layers.shard) {
    team_ = std::make_unique<ShardTeam>(config(), stages_, placements);
  } else {
    hops_ = find_hops(placements, false);
    streaming_hops_ = find_hops(placements, true);
  }
  if (files_.tower) tower_ = std::make_unique<Tower>(last().backend(), *files_.tower, files_.picture_tokens);
}

std::vector<Model::Hop> Model::find_hops(std::span<const Placement> placements, bool streaming) const {
  const auto owner_of = [&](int block) {
    const int layer = block / 2;
    for (size_t index = 0; streaming && block % 2 == 1 && index < stages_.size(); ++index) {
      if (stages_[index]->streams() && placements[index].layers.streams(layer)) return stages_[index].get();
    }
    // The last stage has what no other has: the final norm.
    const auto owner = std::ranges::find_if(placements.begin(), placements.end() - 1, [&](const Placement& placement) {
      return block % 2 == 0 ? placement.layers.has_mixer(layer) : placement.layers.has_feed_forward(layer, pools_);
    });
    return stages_[owner - placements.begin()].get();
  };
  std::vector<Hop> hops;
  for (int block = 0; block <= 2 * std::ssize(config().layers); ++block) {
    const Stage* stage = owner_of(block);
    if (hops.empty() || hops.back().stage != stage) {
      const bool is_new = std::ranges::find(hops, stage, &Hop::stage) == hops.end();
      hops.push_back({stage, {block, block}, is_new});
    }
    ++hops.back().blocks.end;
  }
  return hops;
}

bool Model::is_recurrent() const { return std::ranges::count(config().layers, Mixer::delta) > 0; }

std::vector<size_t> Model::allocated_bytes() const {
  std::vector<size_t> bytes;
  bytes.reserve(stages_.size());
  for (const auto& stage : stages_) bytes.push_back(stage->backend().allocated_bytes());
  return bytes;
}

void Model::run_trunk(const Step& step, std::span<const RowInput> inputs) {
  if (tower_) tower_->make_way();
  if (step.runs.empty()) {
    run_on_last(step, inputs, Program::score);
    return;
  }
  if (step.kind == StepKind::settle) {
    for (const auto& stage : stages_) {
      stage->backend().begin(step);
      stage->run(Program::settle_cache | Program::settle_states);
    }
    return;
  }
  const bool is_prefill = step.kind == StepKind::prefill;
  const std::vector<Hop>& hops = is_prefill && std::ssize(step.rows) >= pools_.streaming_rows ? streaming_hops_ : hops_;
  const bool fills_draft_cache = pools_.mtp && is_prefill;
  // Only the first hop is given the embeddings, which the MTP layer needs.
  const bool fills_at_once = fills_draft_cache && hops.size() <= 1;
  const int first_parts = settles_cache(step) ? Program::settle_cache : 0;
  const int last_parts = (step.outputs.empty() ? 0 : Program::score) | (fills_at_once ? Program::fill_draft_cache : 0);

  if (team_) run_team(step, inputs, first_parts, last_parts);
  const Stage* previous = nullptr;
  for (const Hop& hop : hops) {
    const bool is_last = &hop == &hops.back();
    const std::span<float> rows = hop.stage->backend().begin(is_last ? step : without_outputs(step));
    if (previous == nullptr) {
      embedding_.fill(inputs, rows);
    } else {
      std::ranges::copy(previous->backend().emitted(), rows.begin());
    }
    hop.stage->run(Program::trunk | (hop.is_stages_first ? first_parts : 0) | (is_last ? last_parts : 0), hop.blocks);
    previous = hop.stage;
  }
  if (fills_draft_cache && !fills_at_once) run_on_last(step, inputs, Program::fill_draft_cache);
}

void Model::run_team(const Step& step, std::span<const RowInput> inputs, int first_parts, int last_parts) {
  const std::span<float> rows = last().backend().begin(step);
  embedding_.fill(inputs, rows);
  for (const auto& stage : std::span(stages_).first(stages_.size() - 1))
    std::ranges::copy(rows, stage->backend().begin(without_outputs(step)).begin());
  team_->run(first_parts, last_parts);
}

void Model::run_draft(const Step& step, std::span<const RowInput> inputs) {
  if (tower_) tower_->make_way();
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
