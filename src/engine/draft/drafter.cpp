#include "engine/draft/drafter.h"

#include <algorithm>
#include <array>
#include <functional>

#include "engine/clock.h"
#include "engine/draft/echoes.h"

namespace pergola {
namespace {

constexpr float least_probability = 0.03F;
constexpr int max_mtp_steps = max_tree_rows - 1;
constexpr int expansions_per_step = 2;  // For each sequence.
constexpr float least_echoed_probability = 0.1F;
// While MTP does not pay it is still tried, for this share of the time, to notice when it would.
constexpr float probing_share = 0.004F;

CostCurve guess_costs(const Model& model, const Plan& plan) {
  const bool on_cpu =
      std::ranges::any_of(plan.stages, [](const StagePlan& stage) { return stage.device.kind == DeviceKind::cpu; });
  const float experts = model.config().experts.count > 0 ? 0.04F : 0;
  return {(on_cpu ? 0.1F : 0.008F) + experts, 0.06F + 1 / static_cast<float>(model.config().layers.size())};
}

const std::optional<FixedDrafts>& fixed_drafts(const RoundEntry& entry) {
  return entry.sequence->text.request().fixed_drafts;
}

// The likeliest node for which `eligible` holds, or -1.
template <typename Predicate>
int likeliest(DraftTree& tree, const Predicate& eligible) {
  int best = -1;
  for (int node = 0; node < tree.size(); ++node) {
    if (eligible(node) && (best < 0 || tree[node].probability > tree[best].probability)) best = node;
  }
  return best;
}

}  // namespace

Drafter::Drafter(Model& model, const Plan& plan, const EngineOptions& options, int token_count)
    : token_count_(token_count), costs_(guess_costs(model, plan)) {
  if (plan.mtp) mtp_.emplace(model, options.draft_vocabulary_groups);
  offers_.reserve(size_t{4} * DraftTree::capacity * plan.slot_count);
  expansions_.reserve(max_decode_rows);
}

void Drafter::admit(Sequence& sequence) {
  constexpr int noted_tokens = 4096;
  costs_.expect_change();
  sequence.mtp_hits = RunningRate(std::max(mtp_hits_.rate(), 0.2F), 24);
  if (mtp_) mtp_->vocabulary().note(sequence.text.tokens().last(std::min(sequence.text.size(), noted_tokens)));
}

void Drafter::catch_up(Sequence& sequence) {
  if (mtp_) mtp_->catch_up(sequence);
}

// Lookup goes on from the likeliest of the nodes that an MTP step has added.
void Drafter::absorb_step(const RoundEntry& entry) const {
  Sequence& sequence = *entry.sequence;
  DraftTree& tree = sequence.tree;
  tree.estimate(sequence.acceptance, acceptance_);
  const int size = tree.size();
  for (int count = 0; sequence.lookup && count < expansions_per_step; ++count) {
    const int node = likeliest(tree, [&](int index) {
      return index < size && !tree[index].echoed && !tree[index].expanded && tree[index].depth < entry.draft_limit &&
             tree[index].probability >= least_echoed_probability;
    });
    if (node < 0) break;
    add_echoes_below(sequence, node, entry.draft_limit);
  }
  if (tree.size() > size) tree.estimate(sequence.acceptance, acceptance_);
}

bool Drafter::can_expand(const RoundEntry& entry, int node) const {
  DraftTree& tree = entry.sequence->tree;
  // The root's entry needs the trunk's state of the token before it.
  return !tree[node].expanded && tree[node].depth < entry.draft_limit &&
         (node == 0 ? entry.sequence->pending() == 1 : tree[tree[node].parent].expanded);
}

// Leaves the offers in falling order of probability, within each sequence's limit.
void Drafter::gather_offers(int steps) {
  offers_.clear();
  for (int index = 0; index < std::ssize(entries_); ++index) {
    const RoundEntry& entry = entries_[index];
    if (fixed_drafts(entry)) continue;
    DraftTree& tree = entry.sequence->tree;
    for (int node = 0; node < tree.size(); ++node) {
      const float probability = tree[node].probability;
      if (probability < least_probability) continue;
      if (node > 0) offers_.push_back({probability, index, node, 0});
      if (steps == 0 || !can_expand(entry, node)) continue;
      float promise = probability * tree[node].unclaimed;
      for (int step = 1; step <= steps; ++step) {
        promise *= std::min(entry.sequence->mtp_hits.rate(), 0.99F);
        if (promise >= least_probability) offers_.push_back({promise, index, node, step});
      }
    }
  }
  std::ranges::sort(offers_, std::greater(), &Offer::probability);
  std::array<int, max_slots> taken = {};
  size_t kept = 0;
  for (const Offer& offer : offers_) {
    if (taken[offer.entry]++ < entries_[offer.entry].draft_limit) offers_[kept++] = offer;
  }
  offers_.resize(std::min<size_t>(kept, max_decode_rows - base_rows_));
}

Drafter::Choice Drafter::best_choice(float spent) const {
  auto tokens = static_cast<float>(entries_.size());
  Choice best{0, tokens / (spent + costs_.verification(base_rows_))};
  for (int count = 1; count <= std::ssize(offers_); ++count) {
    tokens += offers_[count - 1].probability;
    // A back end records each size of step at some cost, so large steps come in few sizes.
    if (base_rows_ + count > max_tree_rows && (base_rows_ + count) % 8 != 0) continue;
    const float rate = tokens / (spent + costs_.verification(base_rows_ + count));
    if (rate > best.rate) best = {count, rate};
  }
  return best;
}

void Drafter::add_expansion(const RoundEntry& entry, int node) {
  const auto planned = std::ranges::count(expansions_, entry.sequence, &Expansion::sequence);
  // The root is not run again.
  const auto rows = std::ranges::count(entry.sequence->tree.nodes().subspan(1), true, &DraftNode::expanded) + planned;
  if (planned < expansions_per_step && rows < std::min(mtp_row_limit_, entry.draft_limit)) {
    expansions_.push_back({entry.sequence, node});
  }
}

void Drafter::plan_fixed_expansions(const RoundEntry& entry, int step) {
  if (step >= fixed_drafts(entry)->mtp_depth) return;
  DraftTree& tree = entry.sequence->tree;
  if (fixed_drafts(entry)->rows == 0) {
    int tip = 0;
    while (tree[tip].mtp_favourite >= 0) tip = tree[tip].mtp_favourite;
    if (can_expand(entry, tip)) add_expansion(entry, tip);
    return;
  }
  const int first = likeliest(tree, [&](int node) { return can_expand(entry, node); });
  const int second = likeliest(tree, [&](int node) { return node != first && can_expand(entry, node); });
  if (first >= 0) add_expansion(entry, first);
  if (second < 0) return;
  // The layer's rows are few, so they go to a second node only if its child would be among those verified.
  const float promise = tree[second].probability * tree[second].unclaimed * entry.sequence->mtp_hits.rate();
  const auto likelier =
      std::ranges::count_if(tree.nodes(), [&](const DraftNode& node) { return node.probability > promise; });
  if (likelier + fixed_drafts(entry)->mtp_depth - step <= fixed_drafts(entry)->rows) add_expansion(entry, second);
}

// Another step is worth it if the round would be faster with the nodes that it may be expected to give. Cost rises in
// jumps, which it may take the nodes of several steps to pay for.
void Drafter::plan_expansions(int step, float spent) {
  expansions_.clear();
  gather_offers(0);
  const float rate_now = best_choice(spent).rate;
  for (int steps = 1; steps <= (entries_.size() > 1 ? 3 : 1); ++steps) {
    gather_offers(steps);
    const Choice hoped = best_choice(spent + static_cast<float>(steps) * costs_.draft());
    if (hoped.rate <= rate_now) continue;
    for (const Offer& offer : std::span(offers_).first(hoped.count)) {
      if (offer.steps == 1) add_expansion(entries_[offer.entry], offer.node);
    }
    break;
  }

  const auto is_due = [&](const RoundEntry& entry) {
    return !fixed_drafts(entry) &&
           static_cast<float>(entry.sequence->rounds_without_mtp) * probing_share > costs_.draft();
  };
  const bool probes = step == 0 && (!expansions_.empty() || std::ranges::any_of(entries_, is_due));
  for (const RoundEntry& entry : entries_) {
    if (fixed_drafts(entry)) {
      plan_fixed_expansions(entry, step);
    } else if (probes && can_expand(entry, 0) &&
               std::ranges::count(expansions_, entry.sequence, &Expansion::sequence) == 0) {
      add_expansion(entry, 0);
    }
  }
  std::ranges::sort(expansions_, {}, [](const Expansion& expansion) { return expansion.sequence->slot; });
}

// Returns how many nodes it chose.
int Drafter::choose_fixed(const RoundEntry& entry, int limit) const {
  DraftTree& tree = entry.sequence->tree;
  int count = 0;
  if (fixed_drafts(entry)->rows == 0) {
    for (int node = tree[0].mtp_favourite; node >= 0 && count < limit; node = tree[node].mtp_favourite, ++count) {
      tree[node].chosen = true;
    }
    return count;
  }
  for (int last = 0; count < std::min(limit, fixed_drafts(entry)->rows - 1); ++count) {
    int node = likeliest(tree, [&](int index) {
      return index > 0 && !tree[index].chosen && (tree[index].parent == 0 || tree[tree[index].parent].chosen);
    });
    if (node < 0)
      node = tree.add_child(last, static_cast<Token>(random_bits(entry.sequence->text.size(), count) % token_count_));
    tree[node].chosen = true;
    last = count % 2 == 0 ? node : last;
  }
  return count;
}

void Drafter::draft(std::span<const RoundEntry> entries, bool quiet) {
  entries_ = entries;
  base_rows_ = 0;
  mtp_row_limit_ = std::min(max_tree_rows, max_decode_rows / static_cast<int>(entries.size()));
  for (const RoundEntry& entry : entries) {
    Sequence& sequence = *entry.sequence;
    // One without rows takes an output all the same.
    base_rows_ += std::max(entry.chain_rows, 1);
    sequence.tree.reset(sequence.text.tokens().back());
    ++sequence.rounds_without_mtp;
    add_root_echoes(sequence, entry.draft_limit);
    sequence.tree.estimate(sequence.acceptance, acceptance_);
  }

  float spent = 0;
  for (int step = 0; mtp_ && step < max_mtp_steps; ++step) {
    plan_expansions(step, spent);
    if (expansions_.empty()) break;
    const Clock::time_point start = Clock::now();
    mtp_->expand(expansions_, mtp_row_limit_);
    for (const RoundEntry& entry : entries) {
      if (std::ranges::count(expansions_, entry.sequence, &Expansion::sequence) == 0) continue;
      absorb_step(entry);
      entry.sequence->rounds_without_mtp = 0;
    }
    if (quiet || step > 0) costs_.record_draft(seconds_since(start));
    spent += costs_.draft();
  }

  for (const RoundEntry& entry : entries) {
    if (mtp_) mtp_->catch_up_if_far_behind(*entry.sequence);
    if (fixed_drafts(entry))
      base_rows_ += choose_fixed(entry, std::min(entry.draft_limit, max_decode_rows - base_rows_));
  }
  gather_offers(0);
  for (const Offer& offer : std::span(offers_).first(best_choice(spent).count)) {
    entries[offer.entry].sequence->tree[offer.node].chosen = true;
  }
}

void Drafter::learn(Sequence& sequence, std::span<const Token> truth) {
  if (mtp_) mtp_->vocabulary().note(truth);
  DraftTree& tree = sequence.tree;
  int parent = 0;
  for (const Token token : truth) {
    for (const DraftNode& node : tree.nodes().subspan(parent)) {
      if (node.parent != parent) continue;
      sequence.acceptance.record(node.evidence, node.token == token);
      acceptance_.record(node.evidence, node.token == token);
    }
    const int child = tree.find_child(parent, token);
    if (tree[parent].expanded) {
      const bool hit = child >= 0 && child == tree[parent].mtp_favourite;
      sequence.mtp_hits.record(hit);
      mtp_hits_.record(hit);
    }
    if (child < 0) break;
    parent = child;
  }
}

}  // namespace pergola
