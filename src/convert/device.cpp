#include "convert/device.h"

#include <fmt/format.h>

#include <algorithm>

#include "convert/blocks.h"
#include "core/error.h"
#include "engine/plan.h"

namespace pergola::convert {

Device::Device(const std::vector<DeviceChoice>& choices, int thread_count) {
  const std::vector<DeviceProfile> profiles =
      probe_devices({.devices = choices, .backend = {.thread_count = thread_count}});
  const DeviceProfile& best = *std::ranges::max_element(profiles, {}, [](const DeviceProfile& profile) {
    return std::pair(profile.kind == DeviceKind::cuda, profile.memory_bytes);
  });
  if (!best.present) fail("{} is not here to convert on: --fit names the cards to convert for", best.name);
  name_ = best.kind == DeviceKind::cpu ? best.name : fmt::format("cuda:{}, {}", best.index, best.name);
  // Bytes would add errors that are not the weights'.
  backend_ = {.kind = best.kind, .index = best.index, .thread_count = thread_count, .eight_bit_prefill = false};
  capacity_ = best.memory_bytes - std::min(best.memory_bytes, best.overhead_bytes);
  arithmetic_ = make_arithmetic(backend_, capacity_);
}

Home Device::home_for(size_t bytes, const ModelConfig& config) const {
  const size_t hidden = config.hidden_size;
  const size_t widest = widest_input(config);
  const size_t expert_width = config.experts.width;
  // Generously: Hessians and their factors, copies of a matrix, two heads, the experts, and scratch memory.
  const size_t floats = 4 * widest * widest + 8 * widest * hidden + config.vocabulary_size * hidden +
                        config.experts.count * expert_width * (2 * hidden + expert_width);
  const size_t work_bytes = floats * sizeof(float) + (size_t{4} << 30);
  return backend_.kind == DeviceKind::cpu || bytes + work_bytes <= capacity_ ? Home::device : Home::host;
}

}  // namespace pergola::convert
