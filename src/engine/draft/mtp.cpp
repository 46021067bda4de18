#include "engine/draft/mtp.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace pergola {
namespace {

void add_children(DraftTree& tree, int parent, const Pick& pick, float temperature) {
  for (DraftNode& node : tree.nodes()) {
    if (node.parent == parent) node.evidence.mtp = Evidence::passed_over;
  }
  // Margins are in units of logits, where the layer's errors are.
  std::array<float, ranked_token_count> shares = {};
  float sum = 0;
  for (int rank = 0; rank < ranked_token_count && pick.ranked[rank].token >= 0; ++rank) {
    shares[rank] = std::exp((pick.ranked[rank].score - pick.ranked[0].score) * (temperature > 0 ? temperature : 1));
    sum += shares[rank];
  }
  for (int rank = 0; rank < ranked_token_count && pick.ranked[rank].token >= 0; ++rank) {
    const int child = tree.add_child(parent, pick.ranked[rank].token);
    if (child < 0) return;
    tree[child].evidence.mtp = Evidence::of_mtp(shares[rank] / sum, parent == 0);
    if (rank == 0) tree[parent].mtp_favourite = child;
  }
}

}  // namespace

MtpDrafter::MtpDrafter(Model& model, int vocabulary_groups)
    : model_(model), vocabulary_(model.config().vocabulary_size, vocabulary_groups) {
  draws_.reserve(max_decode_rows);
}

void MtpDrafter::catch_up(Sequence& sequence) {
  while (sequence.draft_length < sequence.length) {
    const int end = std::min(sequence.length, sequence.draft_length + max_tree_rows);
    builder_.clear();
    builder_.add_run(sequence, sequence.draft_length, sequence.first_cell + first_draft_cells);
    for (int& index = sequence.draft_length; index < end; ++index) {
      builder_.add_token(sequence.text, index, sequence.source_cell(index));
    }
    model_.run_draft(builder_.step(StepKind::decode), builder_.inputs());
  }
}

void MtpDrafter::catch_up_if_far_behind(Sequence& sequence) {
  const int oldest = sequence.source_cell(std::min(sequence.draft_length, sequence.length));
  if ((sequence.last_cell() - oldest + ring_cells) % ring_cells >= max_tree_rows) catch_up(sequence);
}

// The tokens that the cache lacks ride along as a chain, and leave their true entries in place of the last drafts'.
void MtpDrafter::add_root(Sequence& sequence) {
  const int first = std::min(sequence.draft_length, sequence.length);
  builder_.add_run(sequence, first, sequence.first_cell + first_draft_cells);
  for (int index = first; index <= sequence.length; ++index) {
    sequence.tree[0].cell = builder_.add_token(sequence.text, index, sequence.source_cell(index));
  }
  sequence.draft_length = sequence.length + 1;
}

// Nodes of earlier steps run again, which costs nothing and spares committing them.
void MtpDrafter::add_branches(Sequence& sequence) {
  DraftTree& tree = sequence.tree;
  const int first_cell = sequence.first_cell + later_draft_cells;
  builder_.add_run(sequence, sequence.text.size(), first_cell);
  const std::span<const int> order = tree.order(&DraftNode::expanded);
  for (const int index : order) {
    const DraftNode& parent = tree[tree[index].parent];
    builder_.add_draft(sequence.text, tree[index], parent.row, parent.cell);
  }
  for (const int index : order) tree[index].cell = first_cell + tree[index].row;
}

void MtpDrafter::expand(std::span<const Expansion> expansions, int row_limit) {
  for (const auto& [sequence, node] : expansions) {
    sequence->tree[node].expanded = true;
    if (node == 0 && sequence->length - sequence->draft_length >= row_limit) catch_up(*sequence);
  }
  builder_.clear();
  const Sequence* previous = nullptr;
  for (const auto& [sequence, node] : expansions) {
    if (node == 0) {
      add_root(*sequence);
    } else if (sequence != previous) {
      add_branches(*sequence);
    }
    builder_.add_output(sequence->tree[node].cell);
    previous = sequence;
  }
  model_.run_draft(builder_.step(StepKind::decode, vocabulary_.groups()), builder_.inputs());

  // With the trunk's noise, a draft agrees with the trunk wherever their logits are close. The root's penalties are
  // near enough for all nodes.
  draws_.clear();
  previous = nullptr;
  Draw root_draw;
  for (const auto& [sequence, node] : expansions) {
    if (sequence != previous) root_draw = sequence->text.draft_draw(adjustments_[sequence->slot]);
    draws_.emplace_back(root_draw).position += sequence->tree[node].depth;
    previous = sequence;
  }
  const std::span<const Pick> picks = model_.sample(draws_);
  for (size_t index = 0; index < expansions.size(); ++index) {
    add_children(expansions[index].sequence->tree, expansions[index].node, picks[index], draws_[index].temperature);
  }
}

}  // namespace pergola
