#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>

#include "core/error.h"
#include "engine/plan.h"
#include "engine/planner/lineups.h"
#include "engine/planner/sharder.h"
#include "engine/planner/splitter.h"

namespace pergola {
namespace {

constexpr KvFormat default_kv_format = {8, 8};

// A faster lineup is preferred while it holds the first of these, and any without the CPU while it holds the second.
constexpr int agent_context = 32768;
constexpr int least_context = 4096;
constexpr int long_context = 131072;

// What is added to the leanest pools, in this order, while the context does not suffer.
struct Comfort {
  int PoolShape::* field;
  int value;
};
constexpr auto comforts = std::to_array<Comfort>({{&PoolShape::prefill_rows, 512},
                                                  {&PoolShape::slot_count, 2},
                                                  {&PoolShape::prefill_rows, 1024},
                                                  {&PoolShape::slot_count, 4},
                                                  {&PoolShape::prefill_rows, 2048},
                                                  {&PoolShape::snapshot_count, 2},
                                                  {&PoolShape::prefill_rows, 4096},
                                                  {&PoolShape::slot_count, 8},
                                                  {&PoolShape::snapshot_count, 4},
                                                  {&PoolShape::snapshot_count, 8},
                                                  {&PoolShape::snapshot_count, 16},
                                                  {&PoolShape::snapshot_count, 32}});

bool is_cpu(const DeviceProfile& device) { return device.kind == DeviceKind::cpu; }
bool uses_cpu(const Lineup& lineup) { return std::ranges::any_of(lineup.devices, is_cpu); }

bool is_mixed(const Lineup& lineup) { return uses_cpu(lineup) && !std::ranges::all_of(lineup.devices, is_cpu); }

// One page more lets a request copy the page that it resumes in.
PoolShape with_context(PoolShape pools, int context) {
  pools.context = context;
  pools.page_count = divide_up(context, page_tokens) + 1;
  return pools;
}

// The greatest value up to `most` that passes, or 0.
template <typename Test>
int greatest(int most, const Test& passes) {
  int low = 0;
  for (int high = most, next = most; low < high; next = (low + high + 1) / 2) {
    if (passes(next)) {
      low = next;
    } else {
      high = next - 1;
    }
  }
  return low;
}

class Planner {
 public:
  Planner(const ModelFiles& files, const std::vector<DeviceProfile>& devices, const EngineOptions& options)
      : files_(files),
        options_(options),
        splitter_(files),
        lineups_(possible_lineups(devices, options, splitter_.config())) {
    const bool wants_mtp = options.speculation == Speculation::automatic || options.speculation == Speculation::mtp;
    lean_ = {.slot_count = std::max(options.slot_count, 1),
             .prefill_rows = options.prefill_rows > 0 ? options.prefill_rows : 256,
             .kv_format = options.kv_format.value_or(default_kv_format),
             .mtp = wants_mtp && files.draft};
    if (lineups_.front().splits_tensors) sharder_.emplace(*files.trunk, splitter_, lineups_.front());
  }

  Plan plan() {
    const Lineup& lineup = choose_lineup();
    const int limit = options_.context > 0 ? options_.context : default_context_limit(lineup);
    const int lean_context = largest_context(lineup, lean_, limit);
    int floor = lean_context == limit ? limit : lean_context / 20 * 17;
    if (lean_context >= long_context) floor = std::max(floor, long_context);

    PoolShape pools = add_comforts(lineup, with_context(lean_, floor));
    pools = with_context(pools, std::max(floor, largest_context(lineup, pools, limit)));
    // A card with room to spare keeps a second full conversation.
    if (options_.context == 0 && lineup.devices.size() == 1 && !uses_cpu(lineup)) {
      pools.page_count = greatest(2 * pools.page_count, [&](int count) {
        PoolShape wider = pools;
        wider.page_count = count;
        return fits(lineup, wider);
      });
    }
    Plan result = assemble(lineup, pools);
    explain(result, lineup);
    return result;
  }

 private:
  int max_context() const { return splitter_.config().max_context; }
  bool fits(const Lineup& lineup, const PoolShape& pools) { return !split(lineup, pools).empty(); }

  std::vector<StagePlan> split(const Lineup& lineup, const PoolShape& pools) {
    return sharder_ && lineup.splits_tensors ? sharder_->split(pools) : splitter_.split(lineup, pools);
  }

  int largest_context(const Lineup& lineup, const PoolShape& pools, int limit) {
    const auto context = [limit](int pages) { return std::min(pages * page_tokens, limit); };
    return context(greatest(divide_up(limit, page_tokens),
                            [&](int pages) { return fits(lineup, with_context(pools, context(pages))); }));
  }

  // Where devices differ in speed, memory for more context would push layers onto the slower.
  int default_context_limit(const Lineup& lineup) const {
    const auto [slowest, fastest] = std::ranges::minmax_element(lineup.devices, {}, &DeviceProfile::bytes_per_second);
    const bool even = slowest->bytes_per_second > 0.9 * fastest->bytes_per_second;
    if (lineup.offloads_experts) return std::min(max_context(), long_context);
    if (uses_cpu(lineup)) return std::min(max_context(), even ? 2 * agent_context : agent_context);
    return even ? max_context() : std::min(max_context(), long_context);
  }

  const Lineup& choose_lineup() {
    const auto first_that_holds = [&](int context, bool with_cpu) {
      const PoolShape pools =
          with_context(lean_, options_.context > 0 ? options_.context : std::min(context, max_context()));
      return std::ranges::find_if(
          lineups_, [&](const Lineup& lineup) { return (with_cpu || !uses_cpu(lineup)) && fits(lineup, pools); });
    };
    for (const auto& [context, with_cpu] :
         {std::pair(agent_context, false), {least_context, false}, {least_context, true}, {page_tokens, true}}) {
      if (const auto lineup = first_that_holds(context, with_cpu); lineup != lineups_.end()) return *lineup;
    }
    refuse();
  }

  int largest_anywhere(const PoolShape& pools) {
    int context = 0;
    for (const Lineup& lineup : lineups_) context = std::max(context, largest_context(lineup, pools, max_context()));
    return context;
  }

  [[noreturn]] void refuse() {
    const int context = options_.context > 0 ? options_.context : std::min(least_context, max_context());
    const auto memory = [](const Lineup& lineup) {
      size_t bytes = 0;
      for (const DeviceProfile& device : lineup.devices) bytes += device.memory_bytes;
      return bytes;
    };
    const Lineup& roomiest = *std::ranges::max_element(lineups_, {}, memory);
    const StagePlan whole =
        splitter_.stage(roomiest.devices.back(), {0, splitter_.layer_count()}, with_context(lean_, context));
    std::string message = fmt::format(
        "{} with a context of {} needs {}, of which {} are weights, and there are {}{}", files_.trunk->name(), context,
        format_bytes(whole.total_bytes()), format_bytes(whole.weight_bytes), format_bytes(memory(roomiest)),
        roomiest.devices.size() > 1 ? " on devices that each need room of their own" : "");

    const int as_asked = largest_anywhere(lean_);
    if (as_asked > 0) message += fmt::format("\n  -c {} would fit", as_asked);
    bool has_advice = as_asked > 0;
    const auto advise = [&](std::string_view option, const auto& change) {
      PoolShape pools = lean_;
      change(pools);
      const int longest = largest_anywhere(pools);
      if (longest <= as_asked) return;
      message += fmt::format("\n  {} would hold a context of {}", option, longest);
      has_advice = true;
    };
    advise("--kv 6,4", [](PoolShape& pools) { pools.kv_format = {6, 4}; });
    advise("--kv 4", [](PoolShape& pools) { pools.kv_format = {4, 4}; });
    advise("--spec lookup", [](PoolShape& pools) { pools.mtp = false; });
    advise("-np 1", [](PoolShape& pools) { pools.slot_count = 1; });
    advise("-ub 256", [](PoolShape& pools) { pools.prefill_rows = 256; });
    if (files_.tower) message += "\n  --no-mmproj, or a smaller --image-max-tokens, may save some memory";
    if (!has_advice) {
      message += fmt::format("\n  it would take a file with fewer bits, or {}",
                             uses_cpu(roomiest) ? "more memory" : "the CPU as one of --devices");
    }
    throw Error(message);
  }

  PoolShape add_comforts(const Lineup& lineup, PoolShape pools) {
    // Other streams stand still during a chunk, so it should take no more than a second.
    const Plan lean = assemble(lineup, pools);
    const double rows_per_second = lean.prefill_tokens_per_second;
    const bool is_recurrent = std::ranges::count(splitter_.config().layers, Mixer::delta) > 0;
    for (const auto& [field, value] : comforts) {
      PoolShape next = pools;
      next.*field = value;
      const bool is_second_slot = field == &PoolShape::slot_count && value == 2;
      if (field == &PoolShape::prefill_rows) {
        const bool on_cpu_alone = std::ranges::all_of(lineup.devices, is_cpu);
        const bool too_long =
            on_cpu_alone ? value > 512 || value > rows_per_second : value > 512 && value > rows_per_second;
        if (options_.prefill_rows > 0 || too_long || value >= 2 * pools.context) continue;
      } else {
        if (field == &PoolShape::slot_count ? options_.slot_count > 0 : !is_recurrent) continue;
        // A small context is asked for to save memory, which states should not then take. An agent's turn leaves three
        // snapshots, though, and waits for each that must go to the host.
        const bool serves_turns = field == &PoolShape::snapshot_count && value <= 4 && pools.context >= agent_context;
        const StagePlan whole = splitter_.stage(lineup.devices.back(), {0, splitter_.layer_count()}, next);
        if (!is_second_slot && !serves_turns && whole.state_bytes > std::max(whole.cache_bytes, size_t{256} << 20))
          continue;
      }
      if (!fits(lineup, next)) continue;
      // The memory may come from moving layers to a slower device.
      if (is_second_slot || assemble(lineup, next).decode_tokens_per_second > 0.99 * lean.decode_tokens_per_second)
        pools = next;
    }
    return pools;
  }

  Plan assemble(const Lineup& lineup, const PoolShape& pools) {
    Plan plan{.stages = split(lineup, pools),
              .context = pools.context,
              .page_count = pools.page_count,
              .slot_count = pools.slot_count,
              .snapshot_count = pools.snapshot_count,
              .prefill_rows = pools.prefill_rows,
              .kv_format = pools.kv_format,
              .mtp = pools.mtp,
              .lookup = options_.speculation == Speculation::automatic || options_.speculation == Speculation::lookup};
    const PoolShape planned = pool_shape(plan);
    size_t host_bytes = lineup.devices.front().host_bytes;
    double decode_seconds = 0;
    double prefill_seconds = 0;
    for (const StagePlan& stage : plan.stages) {
      if (is_cpu(stage.device)) host_bytes -= std::min(host_bytes, stage.reserved_bytes());
      plan.decode_bytes += splitter_.decode_bytes(stage, planned);
      plan.prefill_flops_per_token += splitter_.prefill_flops(stage, planned);
      decode_seconds += splitter_.decode_seconds(stage, planned);
      // Stages work on successive chunks at once.
      prefill_seconds =
          std::max(prefill_seconds, splitter_.prefill_seconds(stage.device, splitter_.prefill_flops(stage, planned)));
    }
    if (sharder_ && lineup.splits_tensors) {
      const ShardTimes times = sharder_->times(plan.stages, planned);
      decode_seconds = times.decode();
      prefill_seconds = times.prefill();
    }
    plan.decode_tokens_per_second = 1 / decode_seconds;
    plan.prefill_tokens_per_second = 1 / prefill_seconds;
    plan.host_cache_bytes = options_.host_cache_bytes.value_or(std::min(host_bytes / 4, size_t{32} << 30));
    return plan;
  }

  void explain(Plan& plan, const Lineup& lineup) {
    const auto note = [&plan](std::string text) { plan.notes.push_back(std::move(text)); };
    if (&lineup != &lineups_.front() && uses_cpu(lineup)) {
      note(fmt::format(
          "The GPUs are too small, so {} on the CPU. A file with fewer bits, or a smaller -c, may be much faster.",
          is_mixed(lineup) ? fmt::format("{} layers{} run", plan.stages.front().layer_count,
                                         lineup.offloads_experts ? "' experts" : "")
                           : "the model runs"));
    } else if (&lineup != &lineups_.front() && lineup.devices.size() > 1) {
      note("No single GPU holds the model and its context, so the faster ones take as many layers as they can.");
    } else if (lineup.devices.size() == 1 && lineups_.size() > 1 && !uses_cpu(lineups_[1])) {
      note(fmt::format("{} is the fastest GPU that holds the model alone; a split would only slow it.",
                       lineup.devices[0].name));
    }
    if (sharder_) {
      plan.notes = sharder_->explain(plan.stages, pool_shape(plan));
      const Lineup by_layers = {lineup.devices, std::vector<int>(lineup.devices.size())};
      if (fits(by_layers, pool_shape(plan))) {
        const Plan other = assemble(by_layers, pool_shape(plan));
        note(
            fmt::format("Split by layers, the estimate would be {:.0f} tokens/s decoding, and {:.0f} reading a prompt.",
                        other.decode_tokens_per_second, other.prefill_tokens_per_second));
      }
    } else if (options_.split_mode == SplitMode::tensor) {
      note("-sm tensor has no effect without a second device to share the layers.");
    }
    if (options_.context == 0 && plan.context < max_context()) {
      const int largest = largest_context(lineup, lean_, max_context());
      if (largest > plan.context)
        note(fmt::format("-c {} would also fit, at some cost in speed, slots or memory.", largest));
    }
    if (options_.slot_count == 0 && plan.slot_count == 1) {
      PoolShape pools = pool_shape(plan);
      pools.slot_count = 2;
      note(fmt::format("Requests run one at a time; -np 2 would leave a context of {}.",
                       largest_context(lineup, pools, max_context())));
    }
    if (plan.mtp && options_.context == 0) {
      PoolShape pools = pool_shape(plan);
      pools.mtp = false;
      const int without = largest_context(lineup, pools, default_context_limit(lineup));
      if (without > plan.context) note(fmt::format("Without MTP (--spec lookup) the context would be {}.", without));
    }
    if (files_.tower) {
      note(fmt::format("Pictures take up to {} tokens each. The vision tower is from {}.", files_.picture_tokens,
                       files_.tower->origin));
    }
    if (options_.speculation == Speculation::automatic && !files_.draft) {
      note("The model has no MTP weights, so drafts come from lookup alone.");
    }
  }

  const ModelFiles& files_;
  const EngineOptions& options_;
  Splitter splitter_;
  std::vector<Lineup> lineups_;
  std::optional<Sharder> sharder_;  // If the one lineup splits tensors.
  PoolShape lean_;
};

void check_options(const ModelFiles& files, const EngineOptions& options) {
  const int max_context = files.trunk->config().max_context;
  if (options.context < 0 || options.context == 1 || options.context > max_context) {
    fail("-c {} is not from 2 to {}, the longest context of {}", options.context, max_context, files.trunk->name());
  }
  if (options.slot_count < 0 || options.slot_count > max_slots)
    fail("-np {} is not from 1 to {}", options.slot_count, max_slots);
  constexpr int most_rows = 16384;
  if (options.prefill_rows != 0 && (options.prefill_rows < max_decode_rows || options.prefill_rows > most_rows)) {
    fail("-ub {} is not from {} to {}", options.prefill_rows, max_decode_rows, most_rows);
  }
  if (options.speculation == Speculation::mtp && !files.draft) {
    fail("--spec mtp needs an MTP head, and {} has none: -md lends it one from another file", files.trunk->name());
  }
}

}  // namespace

Plan make_plan(const ModelFiles& files, const std::vector<DeviceProfile>& devices, const EngineOptions& options) {
  check_options(files, options);
  return Planner(files, devices, options).plan();
}

}  // namespace pergola
