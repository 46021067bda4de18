#pragma once

#include <span>
#include <vector>

#include "model/weights.h"

namespace pergola {

// Feed-forward blocks that wait in host memory, packed as a back end likes them, and take turns in one place on its
// device, the *dock*. They must be used in the order of their layers, and all of them in a step. Each arrives while the
// blocks before it run.
class Streamer {
 public:
  // The dock is the back end's last allocation.
  Streamer(Backend& backend, const ModelFiles& files, Interval layers);

  // False if it has no layers, or the system gave no host memory for them.
  bool works() const { return !blocks_.empty(); }

  // The next block, for the ops queued from here on.
  const FeedForwardBlock& take();
  // Call this once the ops that read a block are queued, which include the one that adds its product.
  void release();

 private:
  struct Block {
    FeedForwardBlock weights;
    std::span<const std::byte> bytes;
  };

  Backend& backend_;
  DeviceWeights weights_;
  std::byte* dock_ = nullptr;
  std::vector<Block> blocks_;
  size_t next_ = 0;
  bool is_taken_ = false;
  const Mark* arrival_ = nullptr;
};

}  // namespace pergola
