#pragma once

#include <memory>
#include <span>
#include <vector>

#include "model/embedding.h"
#include "model/model_files.h"
#include "model/pools.h"
#include "model/record.h"
#include "model/shards/team.h"
#include "model/stage.h"
#include "model/tower.h"

namespace pergola {

// The trunk, the head and the MTP layer, on one back end or several. Steps are queued as on a back end; `inputs` has
// an entry for each row.
//
// The MTP layer's cache shares the trunk's pages. Its entry i is made from token i and the trunk's state of token
// i - 1 (zeros before the first), so that, like the trunk's, it depends on no later token and can be shared by prefix.
class Model {
 public:
  // A stage for offloaded experts comes first; the others are in the order of their layers. Of shards, the
  // one with the head comes last.
  Model(ModelFiles files, std::span<const Placement> placements, const PoolShape& pools, int token_count);

  const ModelConfig& config() const { return files_.trunk->config(); }
  const PoolShape& pools() const { return pools_; }
  bool is_recurrent() const;
  Tower* tower() const { return tower_.get(); }  // Null without vision.
  std::vector<size_t> allocated_bytes() const;   // By stage.

  // A step of any kind, keeping each row's state in its cell and scoring the outputs. A decode step may have outputs
  // alone. A prefill has none, and fills the MTP layer's cache too, from its rows' `state_source`.
  void run_trunk(const Step& step, std::span<const RowInput> inputs);
  // A decode step of the MTP layer. Without outputs it only fills the cache.
  void run_draft(const Step& step, std::span<const RowInput> inputs);

  std::span<const Pick> sample(std::span<const Draw> draws) { return last().backend().sample(draws); }
  void read_logits(std::span<float> logits) { last().backend().read_logits(logits); }
  void wait();

  Record page(int index) const;
  Record cell(int index) const;
  // A recurrent state, with the cell of the token that it ends on.
  Record slot_state(int slot, int last_cell) const;
  Record snapshot_state(int snapshot) const;

 private:
  // A step passes through these in turn.
  struct Hop {
    const Stage* stage = nullptr;
    BlockRange blocks;
    bool is_stages_first = false;
  };

  const Stage& last() const { return *stages_.back(); }
  std::vector<Hop> find_hops(std::span<const Placement> placements, bool streaming) const;
  void run_team(const Step& step, std::span<const RowInput> inputs, int first_parts, int last_parts);
  void run_on_last(const Step& step, std::span<const RowInput> inputs, int parts);

  ModelFiles files_;
  PoolShape pools_;
  Embedding embedding_;
  std::vector<std::unique_ptr<Stage>> stages_;
  std::unique_ptr<ShardTeam> team_;  // In place of hops.
  std::vector<Hop> hops_;
  std::vector<Hop> streaming_hops_;  // For long prefills.
  std::unique_ptr<Tower> tower_;
};

}  // namespace pergola
