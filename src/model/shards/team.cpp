#include "model/shards/team.h"

#include <algorithm>

#include "core/error.h"

namespace pergola {
namespace {

// Beside the parts of Program, so that no program of the last stage alone has the same number.
constexpr int team_program = 128;

}  // namespace

ShardTeam::ShardTeam(const ModelConfig& config, std::span<const std::unique_ptr<Stage>> stages,
                     std::span<const Placement> placements)
    : layers_(config.layers) {
  for (size_t index = 0; index < stages.size(); ++index) {
    const Placement& placement = placements[index];
    members_.push_back({stages[index].get(), placement.layers, placement.backend.kind == DeviceKind::cuda});
  }
  present_.reserve(members_.size());
  connect(placements);
}

void ShardTeam::connect(std::span<const Placement> placements) {
  // Only a GPU's host memory is pinned, as all GPUs need it.
  Backend& lender = std::ranges::max_element(members_, {}, &Member::is_gpu)->backend();
  for (size_t index = 0; index < members_.size(); ++index) {
    Member& owner = members_[index];
    for (Member& reader : members_) {
      const bool is_direct = &reader == &owner || reader.backend().reaches(placements[index].backend);
      for (const int turn : {0, 1}) {
        uint16_t*& host_part = owner.host_parts[turn];
        if (!is_direct && host_part == nullptr) {
          host_part = reinterpret_cast<uint16_t*>(lender.allocate_host(owner.stage->layout().part_bytes));
          if (host_part == nullptr) fail("the system would not pin host memory for -sm tensor. -sm layer needs none");
        }
        reader.sources[turn].push_back(is_direct ? owner.stage->part(turn) : host_part);
      }
    }
  }
}

void ShardTeam::run(int first_parts, int last_parts) {
  const auto ops = [&] {
    fork();
    for (const Member& member : members_) {
      member.stage->queue(first_parts);
      member.backend().embed();
    }
    const int final_norm = 2 * static_cast<int>(layers_.size());
    for (int block = 0; block < final_norm; ++block) queue_block(block);
    members_.back().stage->queue_final_norm(nullptr);
    members_.back().stage->queue(last_parts);
    join();
  };
  // The CPU's share of the work cannot be recorded.
  const bool is_recorded = std::ranges::all_of(members_, &Member::is_gpu);
  enter(0, is_recorded ? team_program + first_parts + last_parts : -1, std::cref(ops));
}

// All members are inside `run` at once. The last one's is innermost, since a recording replays none of what it holds.
void ShardTeam::enter(size_t index, int program, const std::function<void()>& ops) {
  Backend& backend = members_[index].backend();
  if (index + 1 < members_.size()) {
    const auto rest = [&] { enter(index + 1, program, ops); };
    backend.run(-1, std::cref(rest));
    return;
  }
  join();
  backend.run(program, ops);
  fork();
}

void ShardTeam::queue_block(int block) {
  const int turn = block % 2;
  const auto has_part = [&](const Member& member) {
    return turn == 1 || member.layers.has_heads_of(layers_[block / 2]);
  };
  // The CPU works as it queues, so the GPUs get their work first.
  for (const bool on_gpu : {true, false}) {
    for (Member& member : members_) {
      if (member.is_gpu != on_gpu) continue;
      if (has_part(member)) {
        member.backend().share(member.stage->queue_block(block, nullptr), member.stage->part(turn),
                               member.host_parts[turn]);
      }
      member.mark = member.backend().mark();
    }
  }
  for (const Member& member : members_) {
    present_.clear();
    for (size_t index = 0; index < members_.size(); ++index) {
      const Member& other = members_[index];
      // Even one without a part is awaited: it has then read the parts that the next block overwrites.
      if (&other != &member) member.backend().await(other.mark);
      if (has_part(other)) present_.push_back(member.sources[turn][index]);
    }
    member.backend().gather(present_);
  }
}

void ShardTeam::fork() {
  const Mark* mark = members_.back().backend().mark();
  for (const Member& member : std::span(members_).first(members_.size() - 1)) member.backend().await(mark);
}

void ShardTeam::join() {
  for (const Member& member : std::span(members_).first(members_.size() - 1))
    members_.back().backend().await(member.backend().mark());
}

}  // namespace pergola
