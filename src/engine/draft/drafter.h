#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/draft/cost_curve.h"
#include "engine/draft/mtp.h"
#include "engine/plan.h"
#include "engine/sequence.h"

namespace pergola {

// A sequence's part in a round.
struct RoundEntry {
  Sequence* sequence = nullptr;
  int chain_rows = 0;  // For its pending tokens.
  int draft_limit = 0;
};

// Grows each round's draft trees from lookup and MTP, and chooses the nodes that promise most tokens per unit of time.
class Drafter {
 public:
  Drafter(Model& model, const Plan& plan, const EngineOptions& options, int token_count);

  CostCurve& costs() { return costs_; }

  void admit(Sequence& sequence);
  // Brings the MTP layer's cache up to the sequence's length.
  void catch_up(Sequence& sequence);

  // Marks the `chosen` nodes of each tree. `quiet` says that no other work is queued, so that steps can be timed.
  void draft(std::span<const RoundEntry> entries, bool quiet);
  // `truth` is what followed the tree's root. All candidates are judged, verified or not.
  void learn(Sequence& sequence, std::span<const Token> truth);

 private:
  // A node that could be verified, or a descendant that MTP steps could give it.
  struct Offer {
    float probability = 0;
    int entry = 0;
    int node = 0;
    int steps = 0;
  };
  struct Choice {
    int count = 0;  // Of the first offers.
    float rate = 0;
  };

  void absorb_step(const RoundEntry& entry) const;
  bool can_expand(const RoundEntry& entry, int node) const;
  void gather_offers(int steps);
  Choice best_choice(float spent) const;
  void plan_expansions(int step, float spent);
  void plan_fixed_expansions(const RoundEntry& entry, int step);
  void add_expansion(const RoundEntry& entry, int node);
  int choose_fixed(const RoundEntry& entry, int limit) const;

  int token_count_;
  std::optional<MtpDrafter> mtp_;
  CostCurve costs_;
  Acceptance acceptance_{512};
  RunningRate mtp_hits_{0.7F, 128};

  // Of this round.
  std::span<const RoundEntry> entries_;
  int base_rows_ = 0;
  int mtp_row_limit_ = 0;  // For each sequence.
  std::vector<Offer> offers_;
  std::vector<Expansion> expansions_;
};

}  // namespace pergola
