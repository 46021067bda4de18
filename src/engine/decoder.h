#pragma once

#include <span>
#include <vector>

#include "engine/draft/drafter.h"
#include "engine/sequence.h"
#include "engine/step_builder.h"
#include "model/model.h"

namespace pergola {

// Runs rounds: draft, verify, sample, accept. A sequence's rows are its pending tokens as a chain, then its drafts.
class Decoder {
 public:
  Decoder(Model& model, Drafter& drafter);

  // Each sequence must have pages for max_tree_rows more tokens. Those for which the step has no room sit it out.
  // `quiet` says that no other work is queued.
  void run_round(std::span<Sequence* const> sequences, bool quiet);

 private:
  struct Layout {
    int first_cell = 0;
    int first_output = -1;  // The root's, then one for each draft. -1 in a part of a long chain.
    std::span<const int> drafts;
  };

  void gather(std::span<Sequence* const> sequences);
  Layout add_rows(const RoundEntry& entry);
  void prepare_draws(Sequence& sequence, const Layout& layout);
  void accept(const RoundEntry& entry, const Layout& layout, std::span<const Pick> picks);

  Model& model_;
  Drafter& drafter_;
  StepBuilder builder_{max_decode_rows};
  std::vector<RoundEntry> entries_;
  std::vector<Layout> layouts_;

  // By output.
  std::vector<Draw> draws_;
  std::vector<std::vector<Adjustment>> adjustments_{max_decode_rows};
  size_t mask_words_;
  std::vector<uint32_t> masks_;
};

}  // namespace pergola
