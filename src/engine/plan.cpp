#include "engine/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

namespace pergola {

PoolShape pool_shape(const Plan& plan) {
  return {.page_count = plan.page_count,
          .slot_count = plan.slot_count,
          .snapshot_count = plan.snapshot_count,
          .prefill_rows = plan.prefill_rows,
          .context = plan.context,
          .kv_format = plan.kv_format,
          .mtp = plan.mtp,
          .offloaded_layers = plan.stages.front().experts_only ? plan.stages.front().layer_count : 0,
          .streaming_rows = plan.streaming_rows};
}

std::string describe(const Plan& plan) {
  std::string text;
  const auto row = [&](std::string_view label, const auto& cell) {
    text += fmt::format("{:<12}", label);
    for (const StagePlan& stage : plan.stages) {
      text += fmt::format("  {:>{}}", cell(stage), std::max<size_t>(stage.device.name.size(), 12));
    }
    text += '\n';
  };
  const auto bytes_row = [&](std::string_view label, const auto& bytes) {
    row(label, [&](const StagePlan& stage) { return format_bytes(std::invoke(bytes, stage)); });
  };
  row("Device", [](const StagePlan& stage) { return stage.device.name; });
  row("Layers", [](const StagePlan& stage) {
    return fmt::format("{}{}-{}", stage.experts_only ? "experts " : "",
                       stage.first_layer - (stage.starts_early ? 1 : 0), stage.first_layer + stage.layer_count - 1);
  });
  const auto shard_row = [&](std::string_view label, ShardPart part) {
    const auto count = [part](const StagePlan& stage) { return (stage.shard.value_or(Shard()).*part).count; };
    if (std::ranges::any_of(plan.stages, count)) row(label, count);
  };
  shard_row("KV heads", &Shard::kv_heads);
  shard_row("Delta keys", &Shard::key_heads);
  shard_row("Width", &Shard::width);
  const auto slot_count = [](const StagePlan& stage) { return stage.expert_cache.slot_count; };
  if (std::ranges::any_of(plan.stages, slot_count)) row("Experts kept", slot_count);
  bytes_row("Weights", &StagePlan::weight_bytes);
  bytes_row("Drafts", &StagePlan::draft_bytes);
  bytes_row("KV cache", &StagePlan::cache_bytes);
  bytes_row("State", &StagePlan::state_bytes);
  bytes_row("Scratch", &StagePlan::scratch_bytes);
  bytes_row("Driver", [](const StagePlan& stage) { return stage.device.overhead_bytes; });
  bytes_row("Total", &StagePlan::total_bytes);
  bytes_row("Available", [](const StagePlan& stage) { return stage.device.memory_bytes; });
  if (plan.stages.size() > 1 && plan.stages.back().device.kind == DeviceKind::cuda) {
    row("Link", [](const StagePlan& stage) {
      return stage.device.kind == DeviceKind::cuda ? format_rate(stage.device.link_bytes_per_second) : "";
    });
  }

  text += fmt::format("\nContext       {} tokens, of a pool of {}; --kv {}\n", plan.context,
                      (plan.page_count - 1) * page_tokens, to_string(plan.kv_format));
  text += fmt::format("Requests      {} at once, read in chunks of {} tokens\n", plan.slot_count, plan.prefill_rows);
  text += fmt::format("Prefix cache  the pool, {} snapshots, and {} of host memory\n", plan.snapshot_count,
                      format_bytes(plan.host_cache_bytes));
  text += fmt::format("Drafts        {}\n",
                      plan.mtp ? (plan.lookup ? "MTP and lookup" : "MTP") : (plan.lookup ? "lookup" : "none"));
  text += fmt::format("Estimate      {:.0f} tokens/s decoding without drafts, {:.0f} reading a prompt\n",
                      plan.decode_tokens_per_second, plan.prefill_tokens_per_second);
  for (const std::string& note : plan.notes) text += '\n' + note;
  return plan.notes.empty() ? text : text + '\n';
}

}  // namespace pergola
