#include "model/shards/team.h"

#include <algorithm>
#include <array>

namespace pergola {

ShardTeam::ShardTeam(const ModelConfig& config, std::span<const std::unique_ptr<Stage>> stages,
                     std::span<const Placement> placements, const PoolShape& pools)
    : hidden_size_(config.hidden_size),
      blocks_(2 * config.layers.size()),
      residual_(std::max(pools.prefill_rows, max_decode_rows) * hidden_size_),
      emitted_(stages.size()),
      threads_(static_cast<int>(stages.size())) {
  for (size_t index = 0; index < stages.size(); ++index) {
    bool is_first = true;
    for (size_t block = 0; block < blocks_.size(); ++block) {
      if (block % 2 == 0 && !placements[index].layers.has_heads_of(config.layers[block / 2])) continue;
      blocks_[block].push_back({stages[index].get(), is_first});
      is_first = false;
    }
  }
}

void ShardTeam::run(const Step& step, int first_parts) {
  const std::span<float> rows = residual(step);
  for (int block = 0; block < std::ssize(blocks_); ++block) {
    const std::vector<Member>& members = blocks_[block];
    // A thread for each, since the CPU works inside `run`, and a GPU's launches take as long as its kernels.
    threads_.for_each(members.size(), [&](size_t index, int) {
      const auto& [stage, is_stages_first] = members[index];
      std::ranges::copy(rows, stage->backend().begin(step).begin());
      stage->run(Program::trunk | (is_stages_first ? first_parts : 0), {block, block + 1});
      emitted_[index] = stage->backend().emitted();
    });
    reduce(rows, members.size());
  }
}

// Each member has emitted the residual plus its own part. The order is the stages', whichever was done first, and a
// value's sum involves no other value, so a row's bits do not depend on its company.
void ShardTeam::reduce(std::span<float> rows, size_t member_count) {
  constexpr size_t piece_values = 16384;
  constexpr size_t run_values = 256;
  threads_.for_each(divide_up(rows.size(), piece_values), [&](size_t piece, int) {
    const size_t end = std::min(rows.size(), (piece + 1) * piece_values);
    std::array<float, run_values> sums;
    for (size_t first = piece * piece_values; first < end; first += run_values) {
      const size_t count = std::min(run_values, end - first);
      std::copy_n(&emitted_[0][first], count, sums.begin());
      for (size_t member = 1; member < member_count; ++member) {
        const float* emitted = &emitted_[member][first];
        for (size_t index = 0; index < count; ++index) sums[index] += emitted[index] - rows[first + index];
      }
      std::copy_n(sums.begin(), count, &rows[first]);
    }
  });
}

}  // namespace pergola
