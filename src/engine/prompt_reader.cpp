#include "engine/prompt_reader.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

namespace pergola {
namespace {

// A snapshot splits a chunk, which costs about a decode step. So few tokens are read again in one such step.
constexpr int least_saving = max_tree_rows;

void log_miss(const Sequence& sequence, const Resumption& resumption) {
  const int size = sequence.text.prompt_size();
  if (resumption.common == 0 || size - resumption.length <= max_decode_rows) return;
  const auto& boundaries = sequence.text.request().boundaries;
  const auto message =
      std::ranges::upper_bound(boundaries, resumption.common, {}, &Boundary::position) - boundaries.begin();
  spdlog::info("request {}: {} of {} prompt tokens are cached; it first differs from earlier prompts at token {}{}",
               sequence.id, resumption.length, size, resumption.common,
               message > 0 ? fmt::format(", in message {}", message) : "");
}

}  // namespace

PromptReader::PromptReader(Model& model, PrefixCache& cache, Drafter& drafter, PictureEncoder& pictures)
    : model_(model), cache_(cache), drafter_(drafter), pictures_(pictures), builder_(model.pools().prefill_rows) {}

int PromptReader::capacity(const Sequence& sequence) const {
  return std::min(sequence.text.size() + max_tree_rows, sequence.text.max_size());
}

bool PromptReader::start(Sequence& sequence, int slot, int spare_pages) {
  Transcript& text = sequence.text;
  // Without a snapshot, the last token must be computed for the sake of its logits.
  const int reusable = cache_.needs_snapshots() ? text.firm_size() : std::min(text.firm_size(), text.size() - 1);
  const int first_cell = model_.pools().slot_cell(slot);
  const std::optional<Resumption> resumption =
      cache_.acquire(sequence.lease, text.tokens().first(reusable), capacity(sequence), spare_pages,
                     model_.slot_state(slot, first_cell));
  if (!resumption) return false;

  sequence.slot = slot;
  sequence.first_cell = first_cell;
  sequence.length = sequence.draft_length = sequence.last_snapshot = resumption->length;
  sequence.source_cell(sequence.length) = first_cell;
  sequence.read_end = text.firm_size();
  sequence.snapshot_positions.clear();
  if (sequence.lease.owner == 0) plan_snapshots(sequence, resumption->common);
  if (std::exchange(sequence.was_admitted, true)) return true;

  text.leave_queue();
  text.timings().cached_tokens = resumption->length;
  text.timings().prompt_tokens = text.prompt_size() - resumption->length;
  drafter_.admit(sequence);
  log_miss(sequence, *resumption);
  text.report(resumption->length);
  return true;
}

void PromptReader::plan_snapshots(Sequence& sequence, int branch) {
  const Request& request = sequence.text.request();
  const int end = sequence.text.prompt_size();
  std::deque<int>& positions = sequence.snapshot_positions;
  const auto saving = [&](int position) { return position - (positions.empty() ? sequence.length : positions.back()); };
  const auto add_branch_before = [&](int position) {
    if (branch < position - least_saving && saving(branch) > least_saving) positions.push_back(branch);
  };

  if (cache_.needs_snapshots()) {
    for (size_t index = 0; index < request.boundaries.size(); ++index) {
      const auto [position, anchor] = request.boundaries[index];
      const size_t later = request.boundaries.size() - 1 - index;
      if (position <= sequence.length && (anchor || later == 0)) cache_.refresh(sequence.text.tokens().first(position));
      add_branch_before(position);
      // The last message is the likeliest to be edited. Earlier ones get fewer snapshots the further back they are.
      const int spacing = later == 1 ? least_saving : std::max(model_.pools().prefill_rows / 8, (end - position) / 2);
      if (saving(position) > (anchor || later == 0 ? 0 : spacing)) positions.push_back(position);
    }
    add_branch_before(end + least_saving);
    if (saving(end) > least_saving) positions.push_back(end);
  }
  // A request for no output has no decode step to read its last tokens in.
  if (request.max_tokens == 0 && saving(end) > 0) positions.push_back(end);
}

bool PromptReader::read_chunk(Sequence& sequence) {
  Transcript& text = sequence.text;
  const PoolShape& pools = model_.pools();
  std::deque<int>& positions = sequence.snapshot_positions;
  const int first = sequence.length;
  const int end = std::min(first + pools.prefill_rows, positions.empty() ? sequence.read_end : positions.front());
  if (text.ended() || !text.prepare_pictures(first, end, pictures_)) return false;

  builder_.clear();
  builder_.add_run(sequence, first, pools.prefill_cell());
  int cell = sequence.last_cell();
  for (int index = first; index < end; ++index) cell = builder_.add_token(text, index, cell);
  model_.run_trunk(builder_.step(StepKind::prefill), builder_.inputs());
  model_.cell(sequence.first_cell).copy_from(model_.cell(cell));
  sequence.length = sequence.draft_length = end;
  sequence.source_cell(end) = sequence.first_cell;

  const bool planned = !positions.empty() && positions.front() == end;
  if (planned) positions.pop_front();
  // Between messages, chunks' ends serve in the same way as boundaries.
  const int remaining = sequence.read_end - end;
  const bool spaced =
      end - sequence.last_snapshot >= std::max(pools.prefill_rows, remaining / 2) && remaining > least_saving;
  const bool publishes = sequence.lease.owner == 0 && (planned || spaced || !cache_.needs_snapshots());
  if (publishes) publish(sequence);
  if (end <= text.prompt_size()) text.report(end);
  return publishes;
}

void PromptReader::publish(Sequence& sequence) {
  if (!sequence.accepted.empty()) {
    builder_.clear();
    builder_.add_run(sequence, sequence.length, 0, sequence.accepted);
    model_.run_trunk(builder_.step(StepKind::settle), {});
    sequence.accepted.clear();
  }
  drafter_.catch_up(sequence);
  cache_.publish(sequence.lease, sequence.text.tokens().first(sequence.length),
                 model_.slot_state(sequence.slot, sequence.last_cell()));
  sequence.last_snapshot = sequence.length;
}

}  // namespace pergola
