// Times the 27B's vision tower, with synthetic weights: tower_benchmark [cpu]
#include "model/tower.h"

#include <fmt/format.h>

#include "backend/footprint.h"
#include "formats/checkpoint.h"

namespace pergola {
namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

constexpr int max_tokens = 4096;

void measure(DeviceKind kind, const std::string& model, int prefill_rows) {
  const auto checkpoint = open_checkpoint(model);
  const auto weights = checkpoint->find_tower();
  WorkspaceShape shape = {checkpoint->config(), checkpoint->config().vocabulary_size, prefill_rows, 1, 32768, {8, 8}};
  const size_t text_bytes = footprint(kind, shape);
  shape.tower_bytes = tower_bytes(kind, *weights, max_tokens);
  const auto backend = make_backend({.kind = kind});
  backend->reserve(footprint(kind, shape), shape);

  Tower tower(*backend, *weights, max_tokens);
  const Clock::time_point load_start = Clock::now();
  while (tower.load_more()) continue;
  fmt::print("{}, -ub {}: uses {} MiB, of which {} are added; loads in {:.0f} ms\n", model, prefill_rows,
             shape.tower_bytes >> 20, (footprint(kind, shape) - text_bytes) >> 20,
             Milliseconds(Clock::now() - load_start).count());

  for (const ImageSize size : {ImageSize{512, 512}, {1920, 1088}, {2048, 2048}}) {
    if (kind == DeviceKind::cpu && size.width > 512) break;
    auto image = std::make_shared<Image>(size);
    while (std::ssize(image->pixels) < 3 * size.width * size.height) {
      image->pixels.push_back(static_cast<uint8_t>(random_bits(1, image->pixels.size())));
    }
    fmt::print("  {} by {}, ms:", size.width, size.height);
    for (int run = 0; run < (kind == DeviceKind::cpu ? 1 : 3); ++run) {
      const Clock::time_point start = Clock::now();
      tower.start(image);
      while (!tower.advance(std::chrono::milliseconds(25))) continue;
      fmt::print(" {:.1f}", Milliseconds(Clock::now() - start).count());
      tower.take_embeddings();
    }
    fmt::print("\n");
  }
}

}  // namespace
}  // namespace pergola

int main(int count, char** arguments) {
  using pergola::DeviceKind;
  const DeviceKind kind = count > 1 && std::string_view(arguments[1]) == "cpu" ? DeviceKind::cpu : DeviceKind::cuda;
  pergola::measure(kind, "synthetic:27b:q4_k_m", 4096);
  pergola::measure(kind, "synthetic:27b:exl3-3.5", 256);
}
