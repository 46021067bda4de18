#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "model/stage.h"

namespace pergola {

// Runs the trunk on stages that each have a shard of all its layers. After every block each of them adds the parts of
// all to its own residual, in the stages' order, so the residuals keep the same bits. The host queues a whole step at
// once, and on GPUs alone a decode step is one recording, which the stage with the head holds.
class ShardTeam {
 public:
  ShardTeam(const ModelConfig& config, std::span<const std::unique_ptr<Stage>> stages,
            std::span<const Placement> placements);

  // After every back end's `begin`. Of Program, each stage runs `first_parts` before the trunk, and the last one
  // `last_parts` after it.
  void run(int first_parts, int last_parts);

 private:
  // A member may write the parts of a feed-forward block while another still reads those of the mixer, so they have a
  // place each. The index is the block's number modulo 2.
  template <typename Value>
  using ByTurn = std::array<Value, 2>;

  struct Member {
    const Stage* stage = nullptr;
    LayerRange layers;
    bool is_gpu = false;
    ByTurn<uint16_t*> host_parts = {};             // Null if all others reach its own memory.
    ByTurn<std::vector<const uint16_t*>> sources;  // Where it reads the parts that it adds.
    const Mark* mark = nullptr;

    Backend& backend() const { return stage->backend(); }
  };

  void connect(std::span<const Placement> placements);
  void enter(size_t index, int program, const std::function<void()>& ops);
  void queue_block(int block);
  // Later work of the others waits for that of the last member so far, and the other way round.
  void fork();
  void join();

  std::vector<Mixer> layers_;
  std::vector<Member> members_;
  std::vector<const uint16_t*> present_;
};

}  // namespace pergola
