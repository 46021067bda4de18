#include "model/streamer.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

namespace pergola {

Streamer::Streamer(Backend& backend, const ModelFiles& files, Interval layers)
    : backend_(backend), weights_(backend), dock_(backend.allocate(0)) {
  const size_t start = backend.allocated_bytes();
  size_t dock_bytes = 0;
  for (int layer = layers.first; layer < layers.first + layers.count; ++layer) {
    const FeedForwardBlock weights = load_feed_forward(weights_, files, layer, std::nullopt);
    const size_t bytes = backend.allocated_bytes() - start;
    std::byte* home = backend.allocate_host(bytes);
    if (home == nullptr) {
      spdlog::warn("the system would not pin host memory for offloaded weights, so the CPU reads prompts too");
      blocks_.clear();
      return;
    }
    backend.download({home, bytes}, dock_);
    backend.rewind(start);
    blocks_.push_back({weights, {home, bytes}});
    dock_bytes = std::max(dock_bytes, bytes);
  }
  backend.allocate(dock_bytes);
  if (works()) arrival_ = backend.fetch(dock_, blocks_.front().bytes);
}

const FeedForwardBlock& Streamer::take() {
  backend_.await(arrival_);
  is_taken_ = true;
  return blocks_[next_].weights;
}

void Streamer::release() {
  if (!std::exchange(is_taken_, false)) return;
  next_ = (next_ + 1) % blocks_.size();
  arrival_ = backend_.fetch(dock_, blocks_[next_].bytes);
}

}  // namespace pergola
