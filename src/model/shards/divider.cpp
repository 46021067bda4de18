#include "model/shards/divider.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "core/error.h"
#include "formats/blocks.h"
#include "formats/tensor_list.h"

namespace pergola {
namespace {

// The back ends scale activations in groups of this many.
constexpr int least_width = 128;

// Each piece goes to the device that would then have the least work for its share.
std::vector<int> count_pieces(int piece_count, int least, std::span<const double> shares) {
  std::vector<int> counts(shares.size(), least);
  const auto load = [&](size_t device) { return (counts[device] + 1) / shares[device]; };
  for (size_t given = least * shares.size(); given < static_cast<size_t>(piece_count); ++given) {
    ++counts[std::ranges::min(std::views::iota(size_t{0}, shares.size()), {}, load)];
  }
  return counts;
}

}  // namespace

ShardDivider::ShardDivider(const Checkpoint& checkpoint)
    : whole_(whole_shard(checkpoint.config())),
      parts_{{{&Shard::kv_heads}, {&Shard::key_heads}, {&Shard::width, true}, {&Shard::shared_width, true}}} {
  for (Part& part : parts_) {
    const int size = (whole_.*part.member).count;
    part.step = !part.is_width ? std::min(size, 1) : size % least_width == 0 ? std::min(size, least_width) : size;
    part.reason = fmt::format("a piece is a multiple of {}", least_width);
  }
  visit_trunk_tensors(checkpoint.config(), [&](const TensorSpec& spec) {
    // A layer's routed experts have one type.
    if (is_matrix(spec.role) && spec.expert <= 0) widen_step(checkpoint, spec.name());
  });
}

void ShardDivider::widen_step(const Checkpoint& checkpoint, const std::string& name) {
  const std::optional<TensorCut> whole_cut = find_cut(checkpoint.config(), whole_, name);
  if (!whole_cut) return;
  Part& part = *std::ranges::find(parts_, whole_cut->part, &Part::member);
  const Matrix matrix = checkpoint.matrix(name);
  const int size = (whole_.*part.member).count;
  // All pieces are alike, so the first stands for the others.
  const auto suits = [&](int step) {
    Shard piece = whole_;
    piece.*part.member = {0, step};
    const std::optional<TensorCut> found = find_cut(checkpoint.config(), piece, name);
    return size % step == 0 && found && can_cut(matrix, found->cut);
  };
  int step = part.step;
  while (step < size && !suits(step)) step += part.step;
  if (step == part.step) return;
  part.step = step;
  part.reason = fmt::format("{} is {}, in blocks of {}", name, tensor_type_name(matrix.type),
                            cut_alignment(matrix, whole_cut->cut.side));
}

std::vector<Shard> ShardDivider::divide(std::span<const double> shares) const {
  std::vector<Shard> shards(shares.size());
  for (const Part& part : parts_) {
    if (part.step == 0) continue;
    const int size = (whole_.*part.member).count;
    if (part.is_width && size / part.step < std::ssize(shares)) {
      fail("-sm tensor cannot cut a feed-forward width of {} for {} devices: {}. -sm layer needs no cut", size,
           shares.size(), part.reason);
    }
    const std::vector<int> counts = count_pieces(size / part.step, part.is_width ? 1 : 0, shares);
    int first = 0;
    for (size_t device = 0; device < shards.size(); ++device) {
      shards[device].*part.member = {first, counts[device] * part.step};
      first += counts[device] * part.step;
    }
  }
  shards.back().has_head = true;
  return shards;
}

}  // namespace pergola
