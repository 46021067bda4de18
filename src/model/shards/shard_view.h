#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "formats/checkpoint.h"
#include "model/shards/shard.h"

namespace pergola {

// A checkpoint's tensors as one shard has them, or without a shard as they are. It owns the bytes of the matrices that
// it has cut, so it should live no longer than the loading of one block.
class ShardView {
 public:
  // Unless it `reads_bytes`, cut matrices have only their types and sizes.
  explicit ShardView(const Checkpoint& source, const std::optional<Shard>& shard = std::nullopt,
                     bool reads_bytes = true);

  const ModelConfig& config() const { return config_; }
  bool contains(std::string_view name) const { return source_.contains(name); }
  Matrix matrix(std::string_view name);
  std::vector<float> vector(std::string_view name) const;

 private:
  std::optional<MatrixCut> cut_of(std::string_view name) const;

  const Checkpoint& source_;
  std::optional<Shard> shard_;
  bool reads_bytes_;
  ModelConfig config_;
  std::vector<std::vector<std::byte>> bytes_;
};

}  // namespace pergola
