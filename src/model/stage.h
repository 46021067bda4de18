#pragma once

#include <memory>
#include <vector>

#include "model/backend_factory.h"
#include "model/pools.h"
#include "model/record.h"
#include "model/streamer.h"
#include "model/weights.h"

namespace pergola {

struct Placement {
  BackendOptions backend;
  LayerRange layers;
  size_t reserved_bytes = 0;  // stage_bytes(...).total()
  BackendFactory make_backend = pergola::make_backend;
};

// A run of the trunk's blocks. Layer i's mixer is block 2i and its feed-forward 2i + 1; the last is the final norm.
struct BlockRange {
  int first = 0;
  int end = 0;
};

// What one step asks of a stage.
struct Program {
  enum Part : uint8_t {
    settle_cache = 1,
    settle_states = 2,  // In a step without rows; `trunk` does it otherwise.
    trunk = 4,
    fill_draft_cache = 8,
    draft = 16,
    score = 32,
  };
};

// A run of layers on one back end, with their part of the pools.
class Stage {
 public:
  Stage(const ModelFiles& files, const Placement& placement, const PoolShape& pools, int token_count);

  Backend& backend() const { return *backend_; }
  const StageLayout& layout() const { return layout_; }
  bool streams() const { return streamer_->works(); }
  uint16_t* part(int turn) const { return reinterpret_cast<uint16_t*>(parts_.at(turn)); }

  // After the back end's `begin`. `parts` are of Program, and run in its order. The trunk's `blocks` start
  // from the embeddings, and emit their result unless they end the trunk.
  void run(int parts, BlockRange blocks = {}) const;

  // The pieces of `run`, for use inside the back end's. A block takes and gives the projection whose product is still
  // to be added to the residual.
  void queue(int parts, BlockRange blocks = {}) const;
  const Projection* queue_block(int block, const Projection* last) const;
  void queue_final_norm(const Projection* last) const { backend_->keep(last, head_.norm, cells()); }

  Extent page(int index) const { return {backend_.get(), pages_.at(index), pages_.stride}; }
  Extent state(int index) const { return {backend_.get(), states_.at(index), states_.stride}; }
  Extent cell(int index) const { return {backend_.get(), cells_.at(index), cells_.stride}; }

 private:
  Strided allocate(size_t record_bytes, int count);
  void queue_trunk(BlockRange blocks) const;
  void queue_draft(bool only_cache) const;
  const Projection* queue_block(const MixerBlock& block, const Projection* last) const;
  const Projection* queue_block(const FeedForwardBlock& block, const Projection* last) const;
  float* cells() const { return reinterpret_cast<float*>(cells_.base); }

  std::unique_ptr<Backend> backend_;
  DeviceWeights weights_;
  StageLayout layout_;
  Strided pages_, states_, cells_, parts_;
  LayerRange layers_;
  bool is_interrupted_;                          // By offloaded experts.
  std::vector<MixerBlock> mixers_;               // From the first layer on.
  std::vector<FeedForwardBlock> feed_forwards_;  // By layer of the whole model.
  Head head_;
  DraftHead draft_;
  std::unique_ptr<Streamer> streamer_;
};

}  // namespace pergola
