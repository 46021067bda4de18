#pragma once

#include <span>
#include <vector>

#include "engine/draft/vocabulary.h"
#include "engine/sequence.h"
#include "engine/step_builder.h"
#include "model/model.h"

namespace pergola {

// A node for the MTP layer to read.
struct Expansion {
  Sequence* sequence = nullptr;
  int node = 0;
};

// Runs the MTP layer, and keeps its cache up with the trunk's.
class MtpDrafter {
 public:
  MtpDrafter(Model& model, int vocabulary_groups);

  DraftVocabulary& vocabulary() { return vocabulary_; }

  // Makes the cache's entries for all committed tokens.
  void catch_up(Sequence& sequence);
  // The same, but only if the next step could overwrite their sources.
  void catch_up_if_far_behind(Sequence& sequence);

  // One step: adds the layer's best tokens as children of each node, whose parent must have been expanded before. A
  // sequence's nodes are next to each other, and it has at most `row_limit` rows.
  void expand(std::span<const Expansion> expansions, int row_limit);

 private:
  void build_step(std::span<const Expansion> expansions);
  void add_root(Sequence& sequence);
  void add_branches(Sequence& sequence);

  Model& model_;
  DraftVocabulary vocabulary_;
  StepBuilder builder_{max_decode_rows};
  std::vector<Draw> draws_;
  std::vector<std::vector<Adjustment>> adjustments_{max_slots};  // By slot.
};

}  // namespace pergola
