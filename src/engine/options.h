#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/device.h"
#include "backend/layout.h"
#include "model/backend_factory.h"

namespace pergola {

// One entry of --devices.
struct DeviceChoice {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;
  size_t cap_bytes = 0;  // 0 means all that is free.
  std::string card;      // A known card that need not be here, such as "rtx3060". It can only be planned for.
  int lanes = 0;         // Of such a card's link, in PCIe 4.0. 0 leaves it to a guess.
};

enum class Speculation : uint8_t { automatic, off, mtp, lookup };

enum class SplitMode : uint8_t { automatic, none, layer, tensor };

inline constexpr int max_slots = 32;

// Zero or empty leaves a choice to the planner.
struct EngineOptions {
  // All of these are used, in this order; but a CPU beside GPUs only for what they cannot hold, unless it has a share.
  // With none, the planner chooses among the devices that are here.
  std::vector<DeviceChoice> devices;
  std::vector<double> layer_shares;      // -ts: one for each GPU, or for each of `devices`.
  std::optional<int> gpu_layers;         // -ngl: the layers before the last so many run on the CPU.
  std::optional<int> cpu_expert_layers;  // -ncmoe: the first so many layers have their experts on the CPU.
  std::optional<int> cached_experts;     // --expert-cache: GPUs keep at most so many of a layer, and fetch the others.
  SplitMode split_mode = SplitMode::automatic;  // -sm.
  bool streams_weights = true;                  // Offloaded weights may go to a GPU for long prompts.
  int context = 0;                              // -c: the longest request, and the pool that all requests share.
  int slot_count = 0;                           // -np: requests that run at once.
  int prefill_rows = 0;                         // -ub.
  std::optional<KvFormat> kv_format;
  Speculation speculation = Speculation::automatic;

  std::optional<size_t> host_cache_bytes;  // For all that the prefix cache spills. 0 keeps it on the devices.
  std::filesystem::path cache_directory;
  size_t disk_cache_bytes = size_t{32} << 30;

  BackendOptions backend;  // For every device; `kind` and `index` are ignored.

  int draft_vocabulary_groups = 512;  // Of 128 tokens each; an even number.
  BackendFactory make_backend = pergola::make_backend;
};

// Each throws an Error that names the bad value and the good ones, but not the option.
std::vector<DeviceChoice> parse_devices(std::string_view text);  // "cuda:0=8G,cpu", "rtx3060:x4"
KvFormat parse_kv_format(std::string_view text);                 // "f16", "8", "6,4"
Speculation parse_speculation(std::string_view text);            // "auto", "off", "mtp", "lookup"
size_t parse_bytes(std::string_view text);                       // "7.5G", "512MiB", "0": powers of 1024.

std::string to_string(KvFormat format);
std::string to_string(Speculation speculation);
std::string format_bytes(size_t bytes);
std::string format_rate(double bytes_per_second);

}  // namespace pergola
