#include "engine/decoder.h"

#include <algorithm>
#include <array>

#include "engine/clock.h"

namespace pergola {
namespace {

// Beyond this, the delay of a token matters more than the moment that flushing it at once leaves the device idle.
constexpr double slow_step_seconds = 0.008;

}  // namespace

Decoder::Decoder(Model& model, Drafter& drafter)
    : model_(model),
      drafter_(drafter),
      mask_words_(divide_up(model.config().vocabulary_size, 32)),
      masks_(mask_words_ * max_decode_rows) {
  entries_.reserve(max_slots);
  layouts_.reserve(max_slots);
  draws_.reserve(max_decode_rows);
}

void Decoder::gather(std::span<Sequence* const> sequences) {
  entries_.clear();
  int rows = 0;
  for (Sequence* sequence : sequences) {
    Transcript& text = sequence->text;
    const int chain_rows = std::min(sequence->pending(), max_tree_rows);
    if (rows + std::max(chain_rows, 1) > max_decode_rows) continue;
    rows += std::max(chain_rows, 1);
    const int room = std::min(max_tree_rows - chain_rows, text.max_size() - text.size() - 1);
    entries_.push_back({sequence, chain_rows, chain_rows > 0 ? room : 0});
  }
}

Decoder::Layout Decoder::add_rows(const RoundEntry& entry) {
  Sequence& sequence = *entry.sequence;
  Layout layout{.first_cell = sequence.last_cell() + 1, .drafts = sequence.tree.order(&DraftNode::chosen)};
  if (layout.first_cell + entry.chain_rows + std::ssize(layout.drafts) > sequence.first_cell + ring_cells) {
    layout.first_cell = sequence.first_cell;
  }
  // With nothing pending, as after a prefill, the logits come from the last committed token's cell.
  int root_cell = sequence.last_cell();
  if (entry.chain_rows > 0) builder_.add_run(sequence, sequence.length, layout.first_cell, sequence.accepted);
  for (int row = 0; row < entry.chain_rows; ++row) root_cell = builder_.add_token(sequence.text, sequence.length + row);
  if (entry.chain_rows < sequence.pending()) return layout;

  layout.first_output = builder_.output_count();
  builder_.add_output(root_cell);
  for (const int index : layout.drafts) {
    const DraftNode& node = sequence.tree[index];
    builder_.add_output(builder_.add_draft(sequence.text, node, entry.chain_rows + sequence.tree[node.parent].row));
  }
  return layout;
}

void Decoder::prepare_draws(Sequence& sequence, const Layout& layout) {
  Transcript& text = sequence.text;
  const auto prepare = [&](int output) {
    draws_[output] = text.draw(adjustments_[output], std::span(masks_).subspan(output * mask_words_, mask_words_));
  };
  prepare(layout.first_output);
  int depth = 0;
  for (const int index : layout.drafts) {
    const DraftNode& node = sequence.tree[index];
    // Below a draft that the constraint forbids, nothing will be read.
    if (node.depth > depth + 1) continue;
    for (; depth >= node.depth; --depth) text.leave();
    if (!text.enter(node.token)) continue;
    ++depth;
    prepare(layout.first_output + 1 + node.row);
  }
  for (; depth > 0; --depth) text.leave();
}

void Decoder::accept(const RoundEntry& entry, const Layout& layout, std::span<const Pick> picks) {
  Sequence& sequence = *entry.sequence;
  Transcript& text = sequence.text;
  DraftTree& tree = sequence.tree;
  const int old_size = text.size();
  Timings& timings = text.timings();
  timings.rounds += timings.output_tokens > 0 ? 1 : 0;
  timings.drafted_tokens += static_cast<int>(layout.drafts.size());

  std::array<uint8_t, max_tree_rows> path = {};
  int path_size = 0;
  for (; path_size < entry.chain_rows; ++path_size) path[path_size] = path_size;
  text.guard([&] {
    for (int node = 0; layout.first_output >= 0 && !text.ended();) {
      const Pick& pick = picks[layout.first_output + 1 + tree[node].row];
      if (!text.take(pick)) break;
      node = tree.find_child(node, pick.token());
      if (node < 0 || !tree[node].chosen) break;
      path[path_size++] = entry.chain_rows + tree[node].row;
      ++timings.accepted_tokens;
    }
  });

  // Rows whose tokens were taken back, or may yet be, are simply not committed.
  const int intact = text.take_low_water();
  sequence.draft_length = std::min(sequence.draft_length, intact);
  if (entry.chain_rows > 0) {
    const int committed = std::clamp(std::min(intact, text.firm_size()) - sequence.length, 0, path_size);
    sequence.accepted.assign(path.begin(), path.begin() + committed);
    for (const uint8_t row : sequence.accepted) sequence.source_cell(++sequence.length) = layout.first_cell + row;
  }
  if (intact >= old_size) drafter_.learn(sequence, text.tokens().subspan(old_size));
}

void Decoder::run_round(std::span<Sequence* const> sequences, bool quiet) {
  gather(sequences);
  drafter_.draft(entries_, quiet);

  const Clock::time_point start = Clock::now();
  builder_.clear();
  layouts_.clear();
  for (const RoundEntry& entry : entries_) layouts_.push_back(add_rows(entry));
  model_.run_trunk(builder_.step(StepKind::decode), builder_.inputs());

  // The device is busy from here to `sample`.
  draws_.assign(builder_.output_count(), {});
  for (size_t index = 0; index < entries_.size(); ++index) {
    Sequence& sequence = *entries_[index].sequence;
    sequence.text.flush();
    if (layouts_[index].first_output >= 0) sequence.text.guard([&] { prepare_draws(sequence, layouts_[index]); });
  }
  const std::span<const Pick> picks = draws_.empty() ? std::span<const Pick>() : model_.sample(draws_);
  const double seconds = seconds_since(start);
  if (quiet && builder_.output_count() == builder_.row_count()) {
    drafter_.costs().record_verification(builder_.row_count(), builder_.run_count(), seconds);
  }

  for (size_t index = 0; index < entries_.size(); ++index) {
    Transcript& text = entries_[index].sequence->text;
    const bool is_first = text.timings().output_tokens == 0;
    accept(entries_[index], layouts_[index], picks);
    if (is_first || seconds > slow_step_seconds) text.flush();
  }
}

}  // namespace pergola
