#pragma once

#include "engine/cache/prefix_cache.h"
#include "engine/draft/drafter.h"
#include "engine/sequence.h"
#include "engine/step_builder.h"
#include "model/model.h"

namespace pergola {

// Reads prompts chunk by chunk, and leaves in the cache the places where later ones may resume. A prompt's chunks
// depend only on it and on what the cache holds, never on what else is running.
class PromptReader {
 public:
  PromptReader(Model& model, PrefixCache& cache, Drafter& drafter, PictureEncoder& pictures);

  // Starts a sequence in `slot` from as much as the cache has. Returns false if that would leave fewer than
  // `spare_pages`.
  bool start(Sequence& sequence, int slot, int spare_pages);
  // Reads a chunk, or works for a while on a picture in it. Returns whether the cache has gained a place to resume
  // from.
  bool read_chunk(Sequence& sequence);
  // Commits all that is pending, and lets the cache have the sequence as it stands.
  void publish(Sequence& sequence);

  // The tokens that a sequence's pages must hold for its next round.
  int capacity(const Sequence& sequence) const;

 private:
  void plan_snapshots(Sequence& sequence, int branch);

  Model& model_;
  PrefixCache& cache_;
  Drafter& drafter_;
  PictureEncoder& pictures_;
  StepBuilder builder_;
};

}  // namespace pergola
