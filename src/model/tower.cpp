#include "model/tower.h"

#include "core/error.h"
#include "core/huge_pages.h"

namespace pergola {

Tower::Tower(Backend& backend, const TowerWeights& weights, int max_tokens)
    : weights_(weights), max_tokens_(max_tokens), device_(backend.make_tower(weights, max_tokens)) {}

bool Tower::load_more() {
  if (loaded_parts_ == weights_.parts.size()) return false;
  device_->load(loaded_parts_);
  ++loaded_parts_;
  return true;
}

void Tower::start(std::shared_ptr<const Image> image) {
  const auto [width, height] = image->size;
  const int64_t token_count = int64_t{width / cell_side} * (height / cell_side);
  if (width <= 0 || height <= 0 || width % cell_side != 0 || height % cell_side != 0 || token_count > max_tokens_ ||
      std::ssize(image->pixels) != int64_t{3} * width * height) {
    fail("a picture of {} by {} has not been resized for the vision tower", width, height);
  }
  image_ = std::move(image);
  embeddings_.clear();
  embeddings_.reserve(token_count * weights_.config.output_size);
  prefer_huge_pages(reinterpret_cast<std::byte*>(embeddings_.data()), embeddings_.capacity() * sizeof(float));
  part_ = 0;
  pass_ = patch_ = 0;
}

bool Tower::advance(std::chrono::steady_clock::duration time) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point deadline = Clock::now() + time;
  while (load_more()) {
    if (Clock::now() >= deadline) return false;
  }
  const size_t part_count = weights_.parts.size();
  const size_t size =
      static_cast<size_t>(PatchGrid::of(image_->size).count()) / cell_patches * weights_.config.output_size;
  while (part_ < part_count) {
    run_chunk();
    // Touching the result's pages takes milliseconds, so it is done bit by bit while the device works.
    embeddings_.resize(size * std::min(part_ + 1, part_count) / part_count);
    if (!may_pause()) continue;
    device_->wait();
    if (part_ < part_count && Clock::now() >= deadline) return false;
  }
  image_.reset();
  return true;
}

bool Tower::may_pause() const { return device_->pauses_within_parts() || (pass_ == 0 && patch_ == 0); }

void Tower::run_chunk() {
  using enum TowerPart::Kind;
  TowerDevice& device = *device_;
  const int patch_count = PatchGrid::of(image_->size).count();
  if (pass_ == 0 && patch_ == 0) {
    if (part_ == 0) device.begin(*image_);
    const int chunk_count = divide_up(patch_count, device.enter(part_));
    chunk_patches_ = round_up(divide_up(patch_count, chunk_count), patch_granule);
  }
  const int count = std::min(chunk_patches_, patch_count - patch_);
  device.select(patch_, count);

  const TowerPart::Kind kind = weights_.parts[part_].kind;
  if (kind == embedding) {
    device.embed();
    device.add_output();
  } else if (kind == attention && pass_ == 0) {
    device.project_inputs();
    device.keep_heads();
  } else if (kind == attention) {
    device.attend();
    device.add_output();
  } else {
    device.project_inputs();
    device.activate();
    const size_t width = weights_.config.output_size;
    if (kind == merger) {
      device.emit_output(std::span(embeddings_).subspan(patch_ / cell_patches * width, count / cell_patches * width));
    } else {
      device.add_output();
    }
  }

  if ((patch_ += count) < patch_count) return;
  patch_ = 0;
  pass_ = kind == attention && pass_ == 0 ? 1 : 0;
  if (pass_ == 0) ++part_;
}

}  // namespace pergola
