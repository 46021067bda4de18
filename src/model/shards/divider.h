#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "formats/checkpoint.h"
#include "model/shards/shard.h"

namespace pergola {

// Divides a model's heads and widths among devices, at the places where all of its matrices can be cut.
class ShardDivider {
 public:
  explicit ShardDivider(const Checkpoint& checkpoint);

  // A shard for each of the positive `shares`; the last has the head. Throws an Error, naming the tensor that is in the
  // way, unless every device can have some of the feed-forward width.
  std::vector<Shard> divide(std::span<const double> shares) const;

 private:
  struct Part {
    ShardPart member = nullptr;
    bool is_width = false;
    int step = 0;        // The size of the smallest piece, which divides the whole. 0 if the model has no such part.
    std::string reason;  // Why pieces are no smaller.
  };

  void widen_step(const Checkpoint& checkpoint, const std::string& name);

  Shard whole_;
  std::array<Part, 4> parts_;
};

}  // namespace pergola
