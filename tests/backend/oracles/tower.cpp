#include "backend/oracles/tower.h"

#include "backend/footprint.h"

namespace pergola::testing {
namespace {

std::unique_ptr<Backend> reserve_for_tower(DeviceKind kind, size_t bytes) {
  const WorkspaceShape shape = {.config = {.vocabulary_size = 256,
                                           .hidden_size = 256,
                                           .feed_forward_size = 256,
                                           .layers = {Mixer::attention},
                                           .attention = {2, 1, 64, false, {64, 1e4}}},
                                .slot_count = 1,
                                .context = 256,
                                .has_head = false,
                                .tower_bytes = bytes};
  std::unique_ptr<Backend> backend = make_backend({.kind = kind});
  backend->reserve(footprint(kind, shape), shape);
  return backend;
}

}  // namespace

std::shared_ptr<const Image> patterned_image(int rows, int columns, uint64_t seed) {
  auto image = std::make_shared<Image>(ImageSize{columns * cell_side, rows * cell_side});
  for (int y = 0; y < image->size.height; ++y) {
    for (int x = 0; x < 3 * image->size.width; ++x) {
      const uint64_t block = random_bits(seed, (y / 24 * 1000 + x / 120) * 3 + x % 3) % 192;
      image->pixels.push_back(static_cast<uint8_t>(block + random_bits(seed + 1, image->pixels.size()) % 64));
    }
  }
  return image;
}

TowerRig::TowerRig(DeviceKind kind, const TowerWeights& weights, int max_tokens, size_t spare_bytes)
    : kind_(kind),
      loan_bytes_(tower_bytes(kind, weights, max_tokens) + spare_bytes),
      backend_(reserve_for_tower(kind, loan_bytes_)),
      tower_(*backend_, weights, max_tokens) {}

std::vector<float> TowerRig::encode(std::shared_ptr<const Image> image) {
  tower_.start(std::move(image));
  while (!tower_.advance(std::chrono::milliseconds(25))) continue;
  return tower_.take_embeddings();
}

void TowerRig::disturb() {
  if (kind_ == DeviceKind::cpu) return;
  // The loan is the end of the workspace. These bytes are NaN at any precision.
  const std::vector<std::byte> garbage(loan_bytes_, std::byte{255});
  backend_->upload(backend_->allocate(0) - loan_bytes_, garbage);
}

}  // namespace pergola::testing
