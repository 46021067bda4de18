#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>
#include <map>
#include <string>

#include "backend/bandwidth.h"
#include "core/error.h"
#include "core/thread_pool.h"
#include "engine/plan.h"
#include "engine/planner/cards.h"

namespace pergola {
namespace {

constexpr size_t mebibyte = size_t{1} << 20;
constexpr double sustained_share = 0.45;         // Of a card's nominal 8-bit rate, over a whole prefill.
constexpr double lane_bytes_per_second = 1.6e9;  // What a lane of PCIe 4.0 delivers.

size_t available_host_bytes() {
  size_t kibibytes = 0;
  std::ifstream memory("/proc/meminfo");
  for (std::string label; memory >> label >> kibibytes && label != "MemAvailable:";) {
    memory.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  size_t container_limit = 0;
  std::ifstream("/sys/fs/cgroup/memory.max") >> container_limit;
  return container_limit > 0 ? std::min(container_limit, kibibytes * 1024) : kibibytes * 1024;
}

// Its speeds are rules of thumb: measuring them would hold up every start.
DeviceProfile cpu_profile(const EngineOptions& options, size_t host_bytes) {
  const int threads = ThreadPool(options.backend.thread_count).thread_count();
  return {.kind = DeviceKind::cpu,
          .name = "CPU, " + std::to_string(threads) + (threads == 1 ? " thread" : " threads"),
          .memory_bytes = host_bytes / 8 * 7,
          .bytes_per_second = std::min(threads * 8e9, 60e9),
          .prefill_flops = threads * 70e9};
}

DeviceProfile gpu_profile(const GpuInfo& gpu) {
  const Card* card = find_card(gpu.name);
  const double operations = card != nullptr ? card->eight_bit_teraops * 1e12 : gpu.bytes_per_second * 300;
  // The context exists already, but for its recorded steps. The margin also lets a desktop open another window.
  constexpr size_t margin = 256 * mebibyte;
  return {.kind = DeviceKind::cuda,
          .index = gpu.index,
          .name = gpu.name,
          .memory_bytes = gpu.free_bytes - std::min(gpu.free_bytes, margin) + gpu.context_bytes,
          .overhead_bytes = gpu.context_bytes,
          .bytes_per_second = gpu.bytes_per_second,
          .prefill_flops = operations * sustained_share,
          .peers = gpu.peers};
}

DeviceProfile absent_profile(const Card& card, int index, int lanes) {
  // A driver keeps some of the memory for itself, and a context grows with the card.
  return {.kind = DeviceKind::cuda,
          .index = index,
          .name = std::string(card.key),
          .present = false,
          .memory_bytes = (size_t{1024} * card.gibibytes - 512) * mebibyte,
          .overhead_bytes = (224 + card.multiprocessors * size_t{3} / 2) * mebibyte,
          .bytes_per_second = card.gigabytes_per_second * 1e9,
          .prefill_flops = card.eight_bit_teraops * 1e12 * sustained_share,
          .link_bytes_per_second = lanes * lane_bytes_per_second};
}

// Links differ by powers of two. Rounding to them keeps the noise of a measurement from changing the plan.
double probe_link(int index, BackendOptions options) {
  options.index = index;
  try {
    return lane_bytes_per_second *
           std::exp2(std::round(std::log2(cuda::measure_link(options) / lane_bytes_per_second)));
  } catch (const Error&) {
    return lane_bytes_per_second;  // A card that is full or unusable must not stop a plan that leaves it out.
  }
}

void probe_links(std::vector<DeviceProfile>& profiles, const BackendOptions& options) {
  std::map<int, double> links;
  for (DeviceProfile& profile : profiles) {
    if (profile.kind != DeviceKind::cuda || !profile.present) continue;
    if (!links.contains(profile.index)) links[profile.index] = probe_link(profile.index, options);
    profile.link_bytes_per_second = links[profile.index];
    if (!options.peer_access) profile.peers.clear();
  }
}

bool is_real_gpu(const DeviceChoice& choice) { return choice.kind == DeviceKind::cuda && choice.card.empty(); }

// A device that is named several times shares its memory: caps first, and the rest in equal parts.
size_t share_of_memory(const DeviceProfile& whole, const DeviceChoice& choice, const std::vector<DeviceChoice>& all) {
  size_t capped_bytes = 0;
  size_t uncapped_count = 0;
  for (const DeviceChoice& other : all) {
    if (other.kind != choice.kind || other.index != choice.index || !other.card.empty()) continue;
    capped_bytes += other.cap_bytes;
    uncapped_count += other.cap_bytes == 0 ? 1 : 0;
  }
  if (choice.cap_bytes == 0) return (whole.memory_bytes - std::min(whole.memory_bytes, capped_bytes)) / uncapped_count;
  if (capped_bytes <= whole.memory_bytes) return choice.cap_bytes;
  return static_cast<size_t>(static_cast<double>(choice.cap_bytes) / static_cast<double>(capped_bytes) *
                             static_cast<double>(whole.memory_bytes));
}

}  // namespace

std::vector<DeviceProfile> probe_devices(const EngineOptions& options) {
  const size_t host_bytes = available_host_bytes();
  const bool needs_gpus =
      options.devices.empty() ? options.gpu_layers != 0 : std::ranges::any_of(options.devices, is_real_gpu);
  const std::vector<GpuInfo> gpus = needs_gpus ? list_gpus() : std::vector<GpuInfo>();

  std::vector<DeviceProfile> profiles;
  if (options.devices.empty()) std::ranges::transform(gpus, std::back_inserter(profiles), gpu_profile);
  for (const DeviceChoice& choice : options.devices) {
    if (!choice.card.empty()) {
      // Most desktops have one wide slot.
      const bool is_first = std::ranges::count(profiles, DeviceKind::cuda, &DeviceProfile::kind) == 0;
      const int lanes = choice.lanes > 0 ? choice.lanes : is_first ? 16 : 4;
      DeviceProfile& profile =
          profiles.emplace_back(absent_profile(*find_card(choice.card), static_cast<int>(profiles.size()), lanes));
      if (choice.cap_bytes > 0) profile.memory_bytes = choice.cap_bytes;
      continue;
    }
    const auto gpu = std::ranges::find(gpus, choice.index, &GpuInfo::index);
    if (is_real_gpu(choice) && gpu == gpus.end()) {
      if (gpus.empty()) fail("there is no cuda:{}: no GPU was found, or this build has no CUDA", choice.index);
      fail("there is no cuda:{}: the last GPU is cuda:{}", choice.index, gpus.back().index);
    }
    DeviceProfile& profile =
        profiles.emplace_back(is_real_gpu(choice) ? gpu_profile(*gpu) : cpu_profile(options, host_bytes));
    profile.memory_bytes = share_of_memory(profile, choice, options.devices);
  }
  const bool implies_cpu =
      options.devices.empty() || options.gpu_layers || options.cpu_expert_layers || options.cached_experts > 0;
  if (implies_cpu && std::ranges::count(profiles, DeviceKind::cpu, &DeviceProfile::kind) == 0) {
    profiles.push_back(cpu_profile(options, host_bytes));
  }
  for (DeviceProfile& profile : profiles) profile.host_bytes = host_bytes;
  if (profiles.size() > 1) probe_links(profiles, options.backend);
  return profiles;
}

}  // namespace pergola
