#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <array>

#include "cli/options/model_options.h"
#include "core/strings.h"

namespace pergola {
namespace {

constexpr int all_layers = 999;

// As in llama-server, the side that is not named stays at 16 bits.
Setter cache_type_into(EngineOptions& engine, int KvFormat::* side) {
  return [&engine, side](const std::string& text) {
    constexpr std::array bits{16, 16, 16, 8, 5, 5, 4, 4, 4};
    const size_t type = parse_choice(text, {"f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"});
    KvFormat format = engine.kv_format.value_or(KvFormat());
    format.*side = bits[type];
    engine.kv_format = format;
  };
}

Setter shares_into(std::vector<double>& shares) {
  return [&shares](std::string text) {
    std::ranges::replace(text, '/', ',');  // llama-bench's spelling.
    shares.clear();
    for (const std::string_view share : split(text, ',')) shares.push_back(parse_number(share, 0, 1e9));
  };
}

Setter speculation_type_into(Speculation& speculation) {
  return [&speculation](const std::string& text) {
    bool mtp = false;
    bool lookup = false;
    const std::string types = lower_case(text);
    for (const std::string_view type : split(types, ',')) {
      if (trim(type).starts_with("ngram-")) {
        lookup = true;
      } else if (parse_choice(type, {"none", "draft-mtp", "mtp", "ngram-*"}) != 0) {
        mtp = true;
      }
    }
    speculation = mtp      ? (lookup ? Speculation::automatic : Speculation::mtp)
                  : lookup ? Speculation::lookup
                           : Speculation::off;
  };
}

void declare_placement(Options& options, EngineOptions& engine) {
  options.group("Placement; the planner chooses what is left out");
  options.add("--devices,--device,-dev", "LIST", "cuda:0,cuda:1,cpu, each with an optional cap: cuda:0=8G",
              [&engine](const std::string& text) { engine.devices = parse_any_devices(text); });
  options.add("--tensor-split,-ts", "A,B", "Each device's share of the layers, or of every layer",
              shares_into(engine.layer_shares));
  options.add("--split-mode,-sm", "auto|none|layer|tensor", "none keeps to one GPU; tensor cuts every layer",
              [&engine](const std::string& text) {
                using enum SplitMode;
                constexpr std::array modes{automatic, none, layer, tensor, tensor};
                engine.split_mode = modes[parse_choice(text, {"auto", "none", "layer", "row", "tensor"})];
              });
  options.add_switch("--no-peer-access", "GPUs exchange sums through host memory only", engine.backend.peer_access,
                     false);
  options.add("--n-gpu-layers,-ngl,--gpu-layers", "N|all|auto", "Layers on GPUs; the rest run on the CPU",
              [&engine](const std::string& text) {
                const std::string word = lower_case(text);
                engine.gpu_layers = word == "all" ? all_layers : word == "auto" ? -1 : parse_integer(text, -1, 1 << 30);
                if (engine.gpu_layers == -1) engine.gpu_layers.reset();
              });
  options.add("--n-cpu-moe,-ncmoe", "N", "Layers whose experts run on the CPU",
              integer_into(engine.cpu_expert_layers, 0));
  options.add("--cpu-moe,-cmoe", "", "Run all experts on the CPU", [&engine](const std::string& text) {
    if (parse_boolean(text)) engine.cpu_expert_layers = all_layers;
  });
  options.add("--expert-cache", "N|max|auto", "Experts of a layer that GPUs keep, fetching the rest; 0 for no cache",
              [&engine](const std::string& text) {
                const std::string word = lower_case(text);
                engine.cached_experts.reset();
                if (word != "auto") engine.cached_experts = word == "max" ? 1 << 30 : parse_integer(text, 0, 1 << 30);
              });
  options.add_switch("--no-op-offload", "Offloaded weights stay on the CPU for long prompts too",
                     engine.streams_weights, false);
  options.add("--threads,-t", "N", "CPU threads (all physical cores)", [&engine](const std::string& text) {
    engine.backend.thread_count = std::max(static_cast<int>(parse_integer(text, -1, 4096)), 0);
  });
}

void declare_memory(Options& options, EngineOptions& engine) {
  options.group("Context and caches");
  options.add("--ctx-size,-c,--context", "N", "Tokens of context, shared by all requests (the most that fit)",
              integer_into(engine.context, 0));
  options.add("--parallel,-np", "N", "Requests that run at once", [&engine](const std::string& text) {
    engine.slot_count = std::max(static_cast<int>(parse_integer(text, -1, max_slots)), 0);
  });
  options.add("--ubatch-size,-ub", "N", "Prompt tokens in a step; fewer save memory",
              integer_into(engine.prefill_rows, 1));
  options.add("--kv", "f16|8|6,4", "Bits of the cache's keys and values, from 2 to 8",
              [&engine](const std::string& text) { engine.kv_format = parse_kv_format(text); });
  options.add("--cache-type-k,-ctk", "TYPE", "The keys' bits as f16, q8_0, q5_0 or q4_0",
              cache_type_into(engine, &KvFormat::key_bits));
  options.add("--cache-type-v,-ctv", "TYPE", "The same for values", cache_type_into(engine, &KvFormat::value_bits));
  options.add("--cache-ram,-cram", "SIZE", "Host memory for idle conversations: 8G, or a number of MiB",
              [&engine](const std::string& text) {
                const bool bare = text.find_first_not_of("0123456789") == std::string::npos;
                engine.host_cache_bytes =
                    text == "-1" ? std::nullopt : std::optional(parse_bytes(bare ? text + "M" : text));
              });
  options.add("--cache-dir", "FOLDER", "Keep the prefix cache, which holds prompts, here across restarts",
              text_into(engine.cache_directory));
  options.add("--cache-dir-size", "SIZE", "The most that it may hold (32G)",
              [&engine](const std::string& text) { engine.disk_cache_bytes = parse_bytes(text); });
}

void declare_speed(Options& options, EngineOptions& engine) {
  options.group("Speed");
  options.add("--spec", "auto|off|mtp|lookup", "Speculation, which never changes a token (auto)",
              [&engine](const std::string& text) { engine.speculation = parse_speculation(text); });
  options.add("--spec-type", "TYPES", "The same as none, draft-mtp or ngram-*",
              speculation_type_into(engine.speculation));
  options.add_switch("--no-8bit-prefill", "Read prompts in 16-bit arithmetic only", engine.backend.eight_bit_prefill,
                     false);
  options.add_switch("--no-dependent-launch", "Do not overlap GPU kernels", engine.backend.dependent_launch, false);
  options.add("--device-deadline", "SECONDS", "A device that is silent this long has failed (60)",
              number_into(engine.backend.deadline_seconds, 0.001, 86400));
}

void declare_llama_server_flags(Options& options) {
  // What these ask for is always so.
  declare_ignored(options, "--jinja,--kv-unified,-kvu,--cont-batching,-cb,--no-context-shift,--swa-full", "");
  declare_ignored(options, "--no-warmup,--cache-prompt,--no-mmproj-offload,--mmap", "");
  for (const char* names : {"--flash-attn,-fa", "--fit,-fit"}) {
    Option& option = options.add(names, "on|off|auto", "", [](const std::string& text) {
      if (lower_case(text) != "auto" && !parse_boolean(text)) spdlog::info("flash attention and fitting are always on");
    });
    option.bare_value = "on";
    option.group.clear();
  }

  const std::string planned = "the planner places the model; `pergola plan` shows how";
  for (const char* names :
       {"--override-tensor,-ot", "--device-draft,-devd", "--spec-draft-ngl,-ngld,--gpu-layers-draft"}) {
    declare_ignored(options, names, "VALUE", planned);
  }
  declare_ignored(options, "--main-gpu,-mg", "N", "choose a GPU with --devices cuda:N");
  declare_ignored(options, "--fit-target,-fitt", "MIB", "leave memory free with a cap, as in --devices cuda:0=14G");
  for (const char* names : {"--spec-draft-n-max,--draft-max,--draft", "--spec-draft-n-min,--draft-min",
                            "--spec-draft-p-min,--draft-p-min"}) {
    declare_ignored(options, names, "N", "drafts are sized by measurement, each round");
  }
  for (const char* names : {"--ctx-checkpoints,-ctxcp", "--cache-reuse"}) {
    declare_ignored(options, names, "N", "the prefix cache has one limit, --cache-ram");
  }
  for (const char* names : {"--cache-type-k-draft,-ctkd", "--cache-type-v-draft,-ctvd"}) {
    declare_ignored(options, names, "TYPE", "drafts use the model's cache type");
  }
  declare_ignored(options, "--batch-size,-b", "N", "--ubatch-size alone sets the size of a step");
  declare_ignored(options, "--threads-batch,-tb", "N", "--threads serves prompts too");
  for (const char* names : {"--no-mmap", "--mlock"})
    declare_ignored(options, names, "", "weights are repacked as they load");
  declare_ignored(options, "--slot-save-path", "FOLDER", "--cache-dir keeps conversations across restarts");
}

}  // namespace

std::vector<DeviceChoice> parse_any_devices(const std::string& text) {
  std::string ours = lower_case(trim(text));
  for (size_t at = ours.find("cuda"); at != std::string::npos; at = ours.find("cuda", at + 1)) {
    if (std::isdigit(static_cast<unsigned char>(ours[at + 4])) != 0) ours.insert(at + 4, ":");
  }
  return parse_devices(ours == "none" ? "cpu" : ours);
}

void declare_engine_options(Options& options, EngineOptions& engine) {
  declare_placement(options, engine);
  declare_memory(options, engine);
  declare_speed(options, engine);
  declare_llama_server_flags(options);
}

}  // namespace pergola
