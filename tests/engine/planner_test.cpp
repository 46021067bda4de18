#include <gmock/gmock.h>

#include "core/error.h"
#include "engine/plan.h"

namespace pergola::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr size_t gibibyte = size_t{1} << 30;

// Without a GPU or any weights: the cards are only planned for.
Plan plan_for(const std::string& model, const std::string& devices, EngineOptions options = {}) {
  options.devices = parse_devices(devices);
  options.backend.thread_count = 8;
  std::vector<DeviceProfile> profiles = probe_devices(options);
  for (size_t index = 0; index < profiles.size(); ++index) {
    DeviceProfile& profile = profiles[index];
    if (profile.kind != DeviceKind::cpu) continue;
    const size_t cap = index < options.devices.size() ? options.devices[index].cap_bytes : 0;
    profile.memory_bytes = cap > 0 ? cap : 48 * gibibyte;
  }
  const ModelFiles files = open_model_files("synthetic:" + model);
  Plan plan = make_plan(files, profiles, options);
  int layers = 0;
  for (const StagePlan& stage : plan.stages) {
    EXPECT_LE(stage.total_bytes(), stage.device.memory_bytes);
    EXPECT_EQ(stage.first_layer, layers);
    layers += stage.experts_only || (stage.shard && !stage.shard->has_head) ? 0 : stage.layer_count;
  }
  EXPECT_EQ(layers, files.trunk->config().layers.size());
  EXPECT_GT(plan.page_count * page_tokens, plan.context);
  return plan;
}

TEST(Planner, CountsTheCacheAndTheStateAsTheArchitectureSays) {
  const Plan plan = plan_for("27b:exl3-4.0", "h100", {.context = 65536, .slot_count = 1, .kv_format = KvFormat()});
  const size_t tokens = size_t{65536} + page_tokens;
  EXPECT_EQ(plan.stages.at(0).cache_bytes, tokens * 64 * 1024);
  EXPECT_GT(plan.stages.at(0).state_bytes, (1 + plan.snapshot_count) * (size_t{144} << 20));
}

TEST(Planner, SmallCardsHoldLongContexts) {
  EXPECT_GE(plan_for("9b:exl3-4.0", "rtx3060=8G").context, 131072);
  EXPECT_LE(plan_for("9b:exl3-4.0", "h100", {.context = 8192}).stages.at(0).total_bytes(), 5.5 * gibibyte);

  EngineOptions options{.kv_format = KvFormat{6, 4}};
  const Plan drafting = plan_for("27b:exl3-3.5", "rtx5060ti=15G", options);
  EXPECT_TRUE(drafting.mtp);
  EXPECT_GE(drafting.context, 131072);
  options.context = 100000;
  EXPECT_EQ(plan_for("27b:exl3-3.5", "h100=7.5G,h100=7.5G", options).stages.size(), 2U);
  options = {.kv_format = KvFormat{6, 4}, .speculation = Speculation::off};
  EXPECT_GE(drafting.context, 0.85 * plan_for("27b:exl3-3.5", "rtx5060ti=15G", options).context);
}

TEST(Planner, AnAgentsContextKeepsATurnsSnapshotsOnTheCard) {
  EXPECT_EQ(plan_for("27b:exl3-4.0", "rtx3090", {.context = 32768, .slot_count = 8}).snapshot_count, 4);
}

TEST(Planner, ALargeCardGetsEverything) {
  const Plan plan = plan_for("27b:q4_k_m", "h100");
  EXPECT_EQ(plan.context, 262144);
  EXPECT_EQ(plan.prefill_rows, 4096);
  EXPECT_EQ(plan.slot_count, 8);
  EXPECT_THAT(describe(plan), AllOf(HasSubstr("h100"), HasSubstr("262144 tokens")));
}

TEST(Planner, PrefersTheFasterCard) {
  const Plan alone = plan_for("9b:exl3-4.0", "rtx3060,rtx4090");
  ASSERT_EQ(alone.stages.size(), 1U);
  EXPECT_EQ(alone.stages[0].device.name, "rtx4090");

  const Plan both = plan_for("27b:q4_k_m", "rtx5060ti,rtx3060");
  ASSERT_EQ(both.stages.size(), 2U);
  EXPECT_EQ(both.stages[1].device.name, "rtx5060ti");
  // More than its share by memory.
  EXPECT_GT(both.stages[1].total_bytes(), both.stages[0].total_bytes() * 16.0 / 12);
}

TEST(Planner, OffloadsOnlyWhatItMust) {
  EXPECT_EQ(plan_for("9b:q4_k_m", "rtx3060,cpu").stages.size(), 1U);
  const Plan plan = plan_for("27b:q4_k_m", "rtx3060,cpu");
  ASSERT_EQ(plan.stages.size(), 2U);
  EXPECT_EQ(plan.stages[0].device.kind, DeviceKind::cpu);
  EXPECT_GT(plan.stages[1].total_bytes(), 0.95 * plan.stages[1].device.memory_bytes);
}

TEST(Planner, OffloadsExpertsBeforeLayers) {
  const Plan plan = plan_for("35b-a3b:q4_k_m", "rtx3080=10G,cpu");
  ASSERT_EQ(plan.stages.size(), 2U);
  EXPECT_TRUE(plan.stages[0].experts_only);
  EXPECT_GT(plan.stages[1].total_bytes(), 9.5 * gibibyte);
  EXPECT_GT(plan.decode_tokens_per_second,
            1.3 * plan_for("35b-a3b:q4_k_m", "rtx3080=10G,cpu", {.cpu_expert_layers = 0}).decode_tokens_per_second);
  EXPECT_EQ(
      plan_for("35b-a3b:q4_k_m", "rtx3060", {.gpu_layers = 99, .cpu_expert_layers = 999}).stages.at(0).layer_count, 40);
  EXPECT_EQ(plan_for("9b:q4_k_m", "rtx3060", {.cpu_expert_layers = 5}).stages.size(), 1U);
}

TEST(Planner, StreamsOffloadedWeightsWhereThatPays) {
  const Plan plan = plan_for("35b-a3b:q4_k_m", "rtx3060,cpu");
  const Plan on_cpu = plan_for("35b-a3b:q4_k_m", "rtx3060,cpu", {.cached_experts = 0, .streams_weights = false});
  EXPECT_EQ(plan.stages.at(1).streamed, (Interval{0, plan.stages[0].layer_count}));
  EXPECT_EQ(on_cpu.stages.at(1).streamed.count + on_cpu.pinned_bytes, 0U);
  EXPECT_GT(plan.prefill_tokens_per_second, 2 * on_cpu.prefill_tokens_per_second);
  EXPECT_LT(plan.streaming_rows, plan.prefill_rows);
  EXPECT_THAT(describe(plan), HasSubstr("--no-op-offload"));
  // A narrower link needs longer chunks to pay.
  EXPECT_GT(plan_for("35b-a3b:q4_k_m", "rtx3060:x8,cpu").streaming_rows, 1.9 * plan.streaming_rows);

  const Plan cramped = plan_for("35b-a3b:q4_k_m", "rtx3060,cpu=16G");
  EXPECT_EQ(cramped.pinned_bytes, 0U);
  EXPECT_THAT(describe(cramped), HasSubstr("no memory for sending"));

  const Plan layers = plan_for("27b:q4_k_m", "rtx3060,cpu", {.gpu_layers = 30});
  EXPECT_EQ(layers.stages.at(1).streamed, (Interval{0, 34}));
}

TEST(Planner, CachesExpertsWhereTheLinkOutrunsTheCpu) {
  const Plan fast = plan_for("35b-a3b:q4_k_m", "rtx5080:x32,cpu");
  ASSERT_EQ(fast.stages.size(), 1U);
  EXPECT_GT(fast.stages[0].expert_cache.slot_count, 40 * 128);
  EXPECT_GT(fast.stages[0].total_bytes(), 0.99 * fast.stages[0].device.memory_bytes);
  EXPECT_THAT(describe(fast), AllOf(HasSubstr("Experts kept"), HasSubstr("--expert-cache 0")));
  EXPECT_TRUE(plan_for("35b-a3b:q4_k_m", "rtx5080:x32,cpu", {.cached_experts = 0}).stages.at(0).experts_only);
  EXPECT_TRUE(plan_for("35b-a3b:q4_k_m", "rtx5080:x32,cpu=12G").stages.at(0).experts_only);

  const Plan slow = plan_for("35b-a3b:q4_k_m", "rtx3060:x8,cpu");
  EXPECT_TRUE(slow.stages.at(0).experts_only);
  EXPECT_THAT(describe(slow), HasSubstr("--expert-cache max"));
  EXPECT_EQ(plan_for("35b-a3b:q4_k_m", "rtx3060:x8", {.cached_experts = 50}).stages.at(0).expert_cache.slot_count,
            2000);
  EXPECT_EQ(plan_for("35b-a3b:q4_k_m", "rtx4060,rtx4060", {.cached_experts = 999}).stages.size(), 2U);
  EXPECT_THAT([] { plan_for("35b-a3b:q4_k_m", "rtx3060,cpu=12G", {.cached_experts = 50}); },
              ThrowsMessage<Error>(HasSubstr("host memory, of which there are 12.00 GiB")));
  EXPECT_THAT([] { plan_for("35b-a3b:q4_k_m", "rtx3060", {.cpu_expert_layers = 3, .cached_experts = 50}); },
              ThrowsMessage<Error>(HasSubstr("-ncmoe")));
}

TEST(Planner, ObeysSharesAndGpuLayers) {
  EXPECT_EQ(plan_for("9b:q4_k_m", "rtx3060,rtx4090", {.layer_shares = {3, 1}}).stages.at(0).layer_count, 24);
  EXPECT_EQ(plan_for("9b:q4_k_m", "rtx3060,rtx4090", {.layer_shares = {1, 0}}).stages.size(), 1U);
  EXPECT_EQ(plan_for("9b:q4_k_m", "rtx3060,cpu", {.gpu_layers = 20}).stages.at(1).layer_count, 20);
  EXPECT_EQ(plan_for("9b:q4_k_m", "rtx3060,cpu", {.gpu_layers = 99}).stages.size(), 1U);
  EXPECT_EQ(plan_for("9b:q4_k_m", "rtx3060,cpu", {.gpu_layers = 0}).stages.at(0).device.kind, DeviceKind::cpu);
  EXPECT_EQ(plan_for("9b:q4_k_m", "cpu,cpu").stages.size(), 2U);
  EXPECT_THAT([] { plan_for("9b:q4_k_m", "rtx3060", {.layer_shares = {1, 1}}); },
              ThrowsMessage<Error>(HasSubstr("-ts")));
}

Shard shard_of(const Plan& plan, size_t stage) { return plan.stages.at(stage).shard.value_or(Shard()); }

TEST(Planner, CutsTensorsOnlyOverWideLinks) {
  const Plan wide = plan_for("27b:q4_k_m", "rtx3060,rtx3060:x16", {.context = 32768});
  EXPECT_TRUE(wide.stages.at(0).shard);
  EXPECT_THAT(describe(wide), AllOf(HasSubstr("25.6 GB/s"), HasSubstr("which is better"), HasSubstr("through host")));
  for (const char* devices : {"rtx3060,rtx3060:x4", "rtx5060ti,rtx3060", "rtx3060:x2,rtx3060:x16"}) {
    const Plan narrow = plan_for("27b:q4_k_m", devices, {.context = 32768});
    EXPECT_FALSE(narrow.stages.at(0).shard) << devices;
    EXPECT_THAT(describe(narrow), HasSubstr("slows prompts too much on a link of")) << devices;
  }
  for (const EngineOptions& options : {EngineOptions{.layer_shares = {1, 1}, .context = 8192},
                                       EngineOptions{.split_mode = SplitMode::layer, .context = 8192}})
    EXPECT_FALSE(plan_for("27b:q4_k_m", "rtx3060,rtx3060:x16", options).stages.at(0).shard);
  EXPECT_EQ(plan_for("9b:q4_k_m", "rtx3060,rtx3060:x16").stages.size(), 1U);
  EXPECT_THAT(describe(plan_for("35b-a3b:q4_k_m", "rtx3080,rtx3080,rtx3080")), HasSubstr("cannot cut"));
}

TEST(Planner, CutsTensorsWhenAsked) {
  const EngineOptions options{.split_mode = SplitMode::tensor, .context = 8192};
  const Plan plan = plan_for("27b:q4_k_m", "rtx4090,rtx3090", options);
  EXPECT_EQ(plan.stages.at(1).device.name, "rtx4090");
  EXPECT_GT(shard_of(plan, 1).width.count, shard_of(plan, 0).width.count);
  EXPECT_THAT(describe(plan),
              AllOf(HasSubstr("KV heads"), HasSubstr("128 times a step"), HasSubstr("Split by layers")));
  EXPECT_THAT(describe(plan_for("9b:q4_k_m", "rtx3060", options)), HasSubstr("-sm tensor has no effect"));
}

TEST(Planner, ShardsFollowSharesOrElseMemory) {
  const Plan shared =
      plan_for("9b:exl3-4.0", "rtx3090,rtx3060,rtx3060", {.layer_shares = {3, 0, 1}, .split_mode = SplitMode::tensor});
  ASSERT_EQ(shared.stages.size(), 2U);
  EXPECT_EQ(shard_of(shared, 0), (Shard{{0, 3}, {0, 12}, {0, 9216}, {}, false}));
  EXPECT_EQ(shard_of(shared, 1), (Shard{{3, 1}, {12, 4}, {9216, 3072}, {}, true}));
  // The faster card is too small for its share by speed.
  const Plan tight = plan_for("27b:q4_k_m", "rtx3080,rtx4060ti", {.split_mode = SplitMode::tensor, .context = 65536});
  EXPECT_EQ(tight.stages.at(1).device.name, "rtx3080");
  EXPECT_LT(shard_of(tight, 1).width.count, shard_of(tight, 0).width.count);
}

TEST(Planner, RefusesWhatTensorParallelismCannotDo) {
  const auto refusal = [](const std::string& model, const std::string& devices, EngineOptions options,
                          const char* words) {
    options.split_mode = SplitMode::tensor;
    EXPECT_THAT([&] { plan_for(model, devices, options); }, ThrowsMessage<Error>(HasSubstr(words)));
  };
  refusal("35b-a3b:q4_k_m", "rtx3090,rtx3090,rtx3090", {}, "experts.0.down_proj");
  refusal("tiny-moe:q8_0", "cpu,cpu", {.cpu_expert_layers = 2}, "-ncmoe");
  refusal("9b:q4_k_m", "rtx3060,rtx3060", {.gpu_layers = 20}, "-ngl");
  refusal("9b:q4_k_m", "rtx3060,rtx3060", {.layer_shares = {1, 1, 1}}, "-ts");
  refusal("27b:q4_k_m", "rtx3060,rtx3060", {.context = 262144}, "would fit");
}

TEST(Planner, SaysWhatWouldFit) {
  std::string message;
  try {
    plan_for("27b:exl3-3.5", "rtx5060ti", {.context = 262144});
  } catch (const Error& error) {
    message = error.what();
  }
  ASSERT_THAT(message, AllOf(HasSubstr("\n  -c "), HasSubstr("--kv 6,4")));
  const int advised = std::stoi(message.substr(message.find("\n  -c ") + 6));
  EXPECT_EQ(plan_for("27b:exl3-3.5", "rtx5060ti", {.context = advised}).context, advised);
  EXPECT_THROW(plan_for("27b:exl3-3.5", "rtx5060ti", {.context = advised + page_tokens}), Error);
  EXPECT_THAT([] { plan_for("27b:q4_k_m", "rtx4060"); }, ThrowsMessage<Error>(HasSubstr("fewer bits")));
}

TEST(EngineOptions, ParsesWhatUsersType) {
  const std::vector<DeviceChoice> devices = parse_devices("CUDA:1=7.5G, cuda0 ,cpu=512MiB,RTX 4070 Ti");
  ASSERT_EQ(devices.size(), 4U);
  EXPECT_EQ(devices[0].index, 1);
  EXPECT_EQ(devices[0].cap_bytes, 7.5 * gibibyte);
  EXPECT_EQ(devices[1].kind, DeviceKind::cuda);
  EXPECT_EQ(devices[2].cap_bytes, gibibyte / 2);
  EXPECT_EQ(devices[3].card, "rtx4070ti");
  EXPECT_EQ(parse_devices("rtx3060:x4=8G").at(0).lanes, 4);
  for (const char* type : {"f16", "8", "6,4", "f16,2"}) EXPECT_EQ(to_string(parse_kv_format(type)), type);

  for (const char* bad :
       {"cuda:", "cuda:-1", "cuda:0=8", "cuda:0=0", "cpu,", "vulkan", "rtx306", "rtx3060:x", "rtx3060:x0", "rtx3060:4"})
    EXPECT_THROW(parse_devices(bad), Error) << bad;
  for (const char* bad : {"", "9", "1", "6,", "6,4,2", "8x"}) EXPECT_THROW(parse_kv_format(bad), Error) << bad;
  for (const char* bad : {"", "G", "-1G", "nanG", "1X", "1e30G"}) EXPECT_THROW(parse_bytes(bad), Error) << bad;
  EXPECT_THROW(parse_speculation("on"), Error);
}

}  // namespace
}  // namespace pergola::testing
