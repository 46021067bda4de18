#include "engine/draft/mtp.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace pergola {
namespace {

// A back end records each size of step at some cost, so MTP steps are padded to few sizes.
int padding(int count) { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(count))) - count; }

int root_rows(const Sequence& sequence) { return std::max(sequence.length - sequence.draft_length, 0) + 1; }

int branch_rows(Sequence& sequence) {
  return static_cast<int>(std::ranges::count(sequence.tree.nodes().subspan(1), true, &DraftNode::expanded));
}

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
    Evidence& evidence = tree[child].evidence;
    evidence.mtp = Evidence::of_mtp(shares[rank] / sum, parent == 0);
    if (tree[parent].copying && evidence.lookup == Evidence::not_asked) evidence.lookup = Evidence::against_copy;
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
    builder_.pad_run(sequence.text, padding(builder_.row_count()));
    model_.run_draft(builder_.step(StepKind::decode), builder_.inputs());
  }
}

void MtpDrafter::catch_up_if_far_behind(Sequence& sequence) {
  const int oldest = sequence.source_cell(std::min(sequence.draft_length, sequence.length));
  if ((sequence.last_cell() - oldest + ring_cells) % ring_cells >= max_tree_rows) catch_up(sequence);
}

// The tokens that the cache lacks ride along as a chain, and leave their true entries in place of the last drafts'.
void MtpDrafter::add_root(Sequence& sequence) {
  const int first = sequence.length + 1 - root_rows(sequence);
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

void MtpDrafter::build_step(std::span<const Expansion> expansions) {
  const auto is_new_run = [&](const Expansion& expansion) {
    return &expansion == expansions.data() || (&expansion - 1)->sequence != expansion.sequence;
  };
  int rows = 0;
  for (const Expansion& expansion : expansions) {
    if (is_new_run(expansion))
      rows += expansion.node == 0 ? root_rows(*expansion.sequence) : branch_rows(*expansion.sequence);
  }
  int missing_rows = padding(rows);
  builder_.clear();
  for (const Expansion& expansion : expansions) {
    Sequence& sequence = *expansion.sequence;
    if (is_new_run(expansion)) {
      expansion.node == 0 ? add_root(sequence) : add_branches(sequence);
      missing_rows -= builder_.pad_run(sequence.text, missing_rows);
    }
    builder_.add_output(sequence.tree[expansion.node].cell);
  }
  for (int count = padding(builder_.output_count()); count > 0; --count) builder_.add_output(0);
}

void MtpDrafter::expand(std::span<const Expansion> expansions, int row_limit) {
  for (const auto& [sequence, node] : expansions) {
    sequence->tree[node].expanded = true;
    if (node == 0 && root_rows(*sequence) > row_limit) catch_up(*sequence);
  }
  build_step(expansions);
  model_.run_draft(builder_.step(StepKind::decode, vocabulary_.groups()), builder_.inputs());

  // With the trunk's noise, a draft agrees with the trunk wherever their logits are close. The root's penalties are
  // near enough for all nodes.
  draws_.clear();
  const Sequence* previous = nullptr;
  Draw root_draw;
  for (const auto& [sequence, node] : expansions) {
    if (sequence != previous) root_draw = sequence->text.draft_draw(adjustments_[sequence->slot]);
    draws_.emplace_back(root_draw).position += sequence->tree[node].depth;
    previous = sequence;
  }
  draws_.resize(builder_.output_count());
  const std::span<const Pick> picks = model_.sample(draws_);
  for (size_t index = 0; index < expansions.size(); ++index) {
    add_children(expansions[index].sequence->tree, expansions[index].node, picks[index], draws_[index].temperature);
  }
}

}  // namespace pergola
