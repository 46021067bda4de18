#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "engine/options.h"
#include "model/model_files.h"
#include "model/pools.h"

namespace pergola {

struct DeviceProfile {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;
  std::string name;
  bool present = true;
  size_t memory_bytes = 0;    // What this process may use in all.
  size_t overhead_bytes = 0;  // The part of that which the driver takes.
  size_t host_bytes = 0;      // Free in the machine that it is in.
  double bytes_per_second = 0;
  double prefill_flops = 0;          // Sustained, as an estimate.
  double link_bytes_per_second = 0;  // Between a GPU and the host.
  std::vector<int> peers;            // The GPUs whose memory it can read directly, by index.
};

// A run of layers on one device. The last stage also holds the head and the MTP layer.
struct StagePlan {
  DeviceProfile device;
  int first_layer = 0;
  int layer_count = 0;

  size_t weight_bytes = 0;
  size_t draft_bytes = 0;  // The MTP layer's weights and its part of the cache.
  size_t cache_bytes = 0;
  size_t state_bytes = 0;  // Recurrent state: slots and snapshots.
  size_t scratch_bytes = 0;

  bool experts_only = false;  // Such a stage comes first, and has its layers' experts in place of the later stages.

  // With the feed-forward half of the layer before its first; without that of its last.
  bool starts_early = false;
  bool ends_early = false;

  std::optional<Shard> shard;  // In tensor parallelism: its part of every layer.
  Interval streamed;           // These two are as in LayerRange.
  ExpertCacheShape expert_cache;

  LayerRange layers() const {
    return {first_layer, layer_count, experts_only, starts_early, ends_early, shard, streamed, expert_cache};
  }

  size_t reserved_bytes() const { return weight_bytes + draft_bytes + cache_bytes + state_bytes + scratch_bytes; }
  size_t total_bytes() const { return reserved_bytes() + device.overhead_bytes; }
};

struct Plan {
  std::vector<StagePlan> stages;
  int context = 0;  // What one request can use: prompt and output.
  int page_count = 0;
  int slot_count = 0;
  int snapshot_count = 0;  // Those that the devices hold; more go to host memory.
  int prefill_rows = 0;
  int streaming_rows = 0;  // The shortest chunk for which the stages' `streamed` blocks are worth fetching.
  KvFormat kv_format;
  bool mtp = false;
  bool lookup = false;
  size_t host_cache_bytes = 0;
  size_t pinned_bytes = 0;  // Host memory for weights that GPUs fetch.

  // For one stream with a short context, without drafts.
  size_t decode_bytes = 0;  // Read per token: the roofline's numerator.
  double prefill_flops_per_token = 0;
  double decode_tokens_per_second = 0;  // Predictions.
  double prefill_tokens_per_second = 0;

  std::vector<std::string> notes;  // Why it is so, in sentences.
};

// Profiles of options.devices, or else of every GPU that is here and then the CPU.
std::vector<DeviceProfile> probe_devices(const EngineOptions& options);

// A pure function. If nothing fits, its Error says what would.
Plan make_plan(const ModelFiles& files, const std::vector<DeviceProfile>& devices, const EngineOptions& options);

PoolShape pool_shape(const Plan& plan);

// A table and the notes, for a terminal.
std::string describe(const Plan& plan);

}  // namespace pergola
