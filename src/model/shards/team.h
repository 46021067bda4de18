#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/thread_pool.h"
#include "model/stage.h"

namespace pergola {

// Runs the trunk's layers on stages that each have a shard of all of them. After every block, the host adds up what
// the stages have added to the residual.
class ShardTeam {
 public:
  ShardTeam(const ModelConfig& config, std::span<const std::unique_ptr<Stage>> stages,
            std::span<const Placement> placements, const PoolShape& pools);

  // [row][hidden]: the embeddings before `run`, and the input of the final norm after it.
  std::span<float> residual(const Step& step) { return std::span(residual_).first(step.rows.size() * hidden_size_); }

  // Each stage runs `first_parts` of Program before its first block. Returns when all are done.
  void run(const Step& step, int first_parts);

 private:
  struct Member {
    const Stage* stage = nullptr;
    bool is_stages_first = false;
  };

  void reduce(std::span<float> rows, size_t member_count);

  size_t hidden_size_;
  std::vector<std::vector<Member>> blocks_;
  std::vector<float> residual_;
  std::vector<std::span<const float>> emitted_;  // By member of the last block.
  ThreadPool threads_;
};

}  // namespace pergola
