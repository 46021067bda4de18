#include "model/shards/shard_view.h"

#include <utility>

namespace pergola {

ShardView::ShardView(const Checkpoint& source, const std::optional<Shard>& shard, bool reads_bytes)
    : source_(source),
      shard_(shard),
      reads_bytes_(reads_bytes),
      config_(shard ? shard_config(source.config(), *shard) : source.config()) {}

std::optional<MatrixCut> ShardView::cut_of(std::string_view name) const {
  if (!shard_) return std::nullopt;
  std::optional<TensorCut> found = find_cut(source_.config(), *shard_, name);
  if (!found || (*shard_).*found->part == whole_shard(source_.config()).*found->part) return std::nullopt;
  return std::move(found->cut);
}

Matrix ShardView::matrix(std::string_view name) {
  Matrix whole = source_.matrix(name);
  const std::optional<MatrixCut> cut = cut_of(name);
  if (!cut) return whole;
  Matrix part = cut_shape(whole, *cut);
  if (reads_bytes_) part.bytes = bytes_.emplace_back(cut_bytes(whole, *cut));
  return part;
}

std::vector<float> ShardView::vector(std::string_view name) const {
  const std::optional<MatrixCut> cut = cut_of(name);
  return cut ? cut_values(source_.vector(name), cut->intervals) : source_.vector(name);
}

}  // namespace pergola
