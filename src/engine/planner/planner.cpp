#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "core/error.h"
#include "engine/plan.h"
#include "engine/planner/comparison.h"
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
    Choice choice = {lineup, fill(lineup)};
    std::vector<std::string> notes = {consider_rival(choice), consider_expert_caches(choice)};
    // The CPU has no work then, of which the first note would tell.
    if (choice.lineup.cached_experts > 0) notes.front().clear();
    notes.insert(notes.begin(), explain_lineup(choice, &lineup == &lineups_.front()));
    std::erase(notes, "");
    choice.plan.notes = std::move(notes);
    explain(choice.plan, choice.lineup);
    return choice.plan;
  }

 private:
  struct Choice {
    Lineup lineup;
    Plan plan;
  };

  template <typename Compare>
  static std::string adopt(Choice& choice, const Choice& rival, const Compare& compare) {
    Comparison comparison = compare(choice.plan, rival.plan);
    if (comparison.prefers_second) choice = rival;
    return std::move(comparison.note);
  }

  // The same devices may work in a second way. This takes it if it is better and the options allow, and says why.
  std::string consider_rival(Choice& choice) {
    const std::vector<DeviceProfile> devices = choice.lineup.devices;
    if (devices.size() == 1 || choice.lineup.cached_experts > 0) return "";
    if (choice.lineup.splits_tensors) {
      const std::optional<Choice> by_layers = attempt({devices, std::vector<int>(devices.size())});
      return by_layers && !uses_cpu(choice.lineup) ? compare_splits(by_layers->plan, choice.plan).note : "";
    }
    if (uses_cpu(choice.lineup)) {
      if (!options_.streams_weights || std::ranges::any_of(std::span(devices).subspan(1), is_cpu)) return "";
      Lineup streaming = choice.lineup;
      streaming.streams_weights = true;
      const std::optional<Choice> rival = attempt(streaming);
      return rival ? adopt(choice, *rival, compare_offloads)
                   : "The CPU reads prompts too: there is no memory for sending its weights to the GPU.";
    }
    if (options_.split_mode != SplitMode::automatic || !options_.layer_shares.empty()) return "";
    const Lineup by_tensors = {.devices = devices, .splits_tensors = true};
    try {
      sharder_.emplace(*files_.trunk, splitter_, by_tensors);
    } catch (const Error& error) {
      return std::string(error.what()) + ".";
    }
    const std::optional<Choice> rival = attempt(by_tensors);
    return rival ? adopt(choice, *rival, compare_splits) : "Split by tensors (-sm tensor), the model would not fit.";
  }

  std::string consider_expert_caches(Choice& choice) {
    const Lineup& lineup = choice.lineup;
    if (!lineup.offloads_experts || options_.cpu_expert_layers || options_.cached_experts) return "";
    const Lineup gpus = {{lineup.devices.begin() + 1, lineup.devices.end()},
                         {lineup.layer_counts.begin() + 1, lineup.layer_counts.end()}};
    Lineup cached = with_expert_caches(gpus, lineup.devices.front(), splitter_.config().experts.count);
    // Some systems refuse to pin more, and the model would then not load.
    cached.pinnable_bytes /= 2;
    const std::optional<Choice> rival = attempt(cached);
    return rival ? adopt(choice, *rival, compare_expert_homes) : "";
  }

  std::optional<Choice> attempt(const Lineup& lineup) {
    const int context = options_.context > 0 ? options_.context : std::min(page_tokens, max_context());
    if (!fits(lineup, with_context(lean_, context))) return std::nullopt;
    return Choice{lineup, fill(lineup)};
  }

  // The largest pools that a lineup holds.
  Plan fill(const Lineup& lineup) {
    const int limit = options_.context > 0 ? options_.context : default_context_limit(lineup);
    const int lean_context = largest_context(lineup, lean_, limit);
    int floor = lean_context == limit ? limit : lean_context / 20 * 17;
    if (lean_context >= long_context) floor = std::max(floor, long_context);

    PoolShape pools = add_comforts(lineup, with_context(lean_, floor));
    pools = with_context(pools, std::max(floor, largest_context(lineup, pools, limit)));
    // A card with room to spare keeps a second full conversation.
    if (options_.context == 0 && lineup.devices.size() == 1 && !uses_cpu(lineup) && lineup.cached_experts == 0) {
      pools.page_count = greatest(2 * pools.page_count, [&](int count) {
        PoolShape wider = pools;
        wider.page_count = count;
        return fits(lineup, wider);
      });
    }
    return assemble(lineup, pools);
  }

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
    if (lineup.offloads_experts || lineup.cached_experts > 0) return std::min(max_context(), long_context);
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

    if (roomiest.cached_experts > 0) {
      message += fmt::format("\n  --expert-cache moves the routed experts to host memory, of which there are {}",
                             format_bytes(roomiest.pinnable_bytes));
    }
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
      message += fmt::format(
          "\n  it would take a file with fewer bits, or {}",
          uses_cpu(roomiest) || roomiest.cached_experts > 0 ? "more memory" : "the CPU as one of --devices");
    }
    throw Error(message);
  }

  PoolShape add_comforts(const Lineup& lineup, PoolShape pools) {
    // Other streams stand still during a chunk, so it should take no more than a second.
    Plan lean = assemble(lineup, pools);
    const double rows_per_second = lean.prefill_tokens_per_second;
    const bool is_recurrent = std::ranges::count(splitter_.config().layers, Mixer::delta) > 0;
    for (const auto& [field, value] : comforts) {
      PoolShape next = pools;
      next.*field = value;
      const bool is_second_slot = field == &PoolShape::slot_count && value == 2;
      if (field == &PoolShape::prefill_rows && (lineup.streams_weights || lineup.cached_experts > 0)) {
        // Every chunk waits for all the weights, so a longer one is worth both its pause and some layers.
        if (options_.prefill_rows > 0 || value >= 2 * pools.context || !fits(lineup, next)) continue;
        Plan longer = assemble(lineup, next);
        if (turn_seconds(longer) > 0.97 * turn_seconds(lean)) continue;
        lean = std::move(longer);
        pools = next;
        continue;
      }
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
    double prefill_seconds = splitter_.prefill_seconds(plan.stages, planned);
    for (const StagePlan& stage : plan.stages) {
      if (is_cpu(stage.device)) host_bytes -= std::min(host_bytes, stage.reserved_bytes());
      plan.pinned_bytes += splitter_.pinned_expert_bytes(stage);
      plan.decode_bytes += splitter_.decode_bytes(stage, planned);
      plan.prefill_flops_per_token += splitter_.prefill_flops(stage, planned);
      decode_seconds += splitter_.decode_seconds(stage, planned);
    }
    if (sharder_ && lineup.splits_tensors) {
      const ShardTimes times = sharder_->times(plan.stages, planned);
      decode_seconds = times.decode();
      prefill_seconds = times.prefill();
    }
    if (const StreamingCost streaming = splitter_.streaming_cost(plan.stages); streaming.saved_row_seconds > 0) {
      plan.streaming_rows =
          static_cast<int>(std::min(std::ceil(streaming.chunk_seconds / streaming.saved_row_seconds), 1e9));
      plan.pinned_bytes = streaming.bytes;
    }
    host_bytes -= std::min(host_bytes, plan.pinned_bytes);
    plan.decode_tokens_per_second = 1 / decode_seconds;
    plan.prefill_tokens_per_second = 1 / prefill_seconds;
    plan.host_cache_bytes = options_.host_cache_bytes.value_or(std::min(host_bytes / 4, size_t{32} << 30));
    return plan;
  }

  std::string explain_lineup(const Choice& choice, bool is_first) const {
    const auto& [chosen, plan] = choice;
    if (chosen.cached_experts > 0) {
      return fmt::format(
          "The routed experts lie in {} of host memory. The GPU keeps those that it used last, and fetches the others.",
          format_bytes(plan.pinned_bytes));
    }
    if (!is_first && uses_cpu(chosen)) {
      return fmt::format(
          "The GPUs are too small, so {} on the CPU. A file with fewer bits, or a smaller -c, may be much faster.",
          is_mixed(chosen) ? fmt::format("{} layers{} run", plan.stages.front().layer_count,
                                         chosen.offloads_experts ? "' experts" : "")
                           : "the model runs");
    }
    if (!is_first && chosen.devices.size() > 1)
      return "No single GPU holds the model and its context, so the faster ones take as much of it as they can.";
    if (chosen.devices.size() == 1 && lineups_.size() > 1 && !uses_cpu(lineups_[1]))
      return fmt::format("{} is the fastest GPU that holds the model alone, so it is not split.",
                         chosen.devices[0].name);
    return "";
  }

  void explain(Plan& plan, const Lineup& lineup) {
    const auto note = [&plan](std::string text) { plan.notes.push_back(std::move(text)); };
    if (sharder_ && lineup.splits_tensors) {
      std::ranges::for_each(sharder_->explain(plan.stages, pool_shape(plan)), note);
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
  std::optional<Sharder> sharder_;  // For the one lineup that splits tensors.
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
