#include "cli/options/model_options.h"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "cli/progress_bar.h"
#include "core/strings.h"
#include "server/json/field.h"

namespace pergola {
namespace {

// -1 is llama-server's "no limit".
Setter limit_into(std::optional<int>& target) {
  return [&target](const std::string& text) {
    const auto limit = static_cast<int>(parse_integer(text, -1, std::numeric_limits<int>::max()));
    target = limit < 0 ? std::nullopt : std::optional(limit);
  };
}

void declare_sampling(Options& options, server::SamplingChoices& sampling) {
  options.group("Sampling, where a request does not say; the model's own settings by default");
  options.add("--temp,--temperature", "X", "Temperature; 0 is greedy", number_into(sampling.temperature, 0, 100));
  options.add("--top-p", "X", "Top-p; 1 is off", number_into(sampling.top_p, 0, 1));
  options.add("--top-k", "N", "Top-k; 0 is off", integer_into(sampling.top_k, -1));
  options.add("--min-p", "X", "Min-p; 0 is off", number_into(sampling.min_p, 0, 1));
  options.add("--seed,-s", "N", "Seed; -1 is random", [&sampling](const std::string& text) {
    const int64_t seed = parse_integer(text, -1, int64_t{1} << 53);
    sampling.seed = seed < 0 ? std::nullopt : std::optional<uint64_t>(seed);
  });
  options.add("--presence-penalty", "X", "Presence penalty", number_into(sampling.presence_penalty, -100, 100));
  options.add("--frequency-penalty", "X", "Frequency penalty", number_into(sampling.frequency_penalty, -100, 100));
  options.add("--repeat-penalty,--repetition-penalty", "X", "Repetition penalty; 1 is off",
              number_into(sampling.repetition_penalty, 0.01, 100));
  options.add("--repeat-last-n", "N", "Tokens that it looks back over; -1 is all",
              integer_into(sampling.repetition_window, -1));
  options.add("--dry-multiplier", "X", "Strength of DRY; 0 is off", number_into(sampling.dry_multiplier, 0, 100));
  options.add("--dry-base", "X", "Its growth with a repeat's length", number_into(sampling.dry_base, 1, 100));
  options.add("--dry-allowed-length", "N", "The longest free repeat", integer_into(sampling.dry_allowed_length, 0));
  options.add("--dry-penalty-last-n", "N", "Tokens that DRY looks back over", integer_into(sampling.dry_window, -1));
  options.add("--xtc-probability", "X", "Chance of XTC; 0 is off", number_into(sampling.xtc_probability, 0, 1));
  options.add("--xtc-threshold", "X", "Its threshold", number_into(sampling.xtc_threshold, 0, 1));
}

}  // namespace

void declare_model_options(Options& options, server::ModelSettings& model) {
  options.add("MODEL", "MODEL", "A folder, a GGUF file, owner/repo[:branch or quant] or synthetic:SHAPE:WEIGHTS",
              text_into(model.location));
  options.group("Model");
  options.add("--model,-m,-hf,--hf-repo", "MODEL", "The same, as an option", text_into(model.location));
  options.add("--model-draft,-md", "MODEL", "Take the MTP head from this file or model",
              text_into(model.draft_location));
  server::VisionSettings& vision = model.vision;
  options.add("--mmproj,-mm", "FILE", "Take the vision tower from this GGUF file", text_into(vision.tower_location));
  options.add_switch("--no-mmproj", "Leave the vision tower out", vision.enabled, false);
  options.add("--image-max-tokens", "N", "Shrink a picture to this many tokens (4096)",
              integer_into(vision.limits.max_tokens, 1, 16384));
  options.add("--image-min-tokens", "N", "Enlarge a picture to this many tokens (64)",
              integer_into(vision.limits.min_tokens, 1, 16384));
}

void declare_reply_options(Options& options, server::ModelSettings& model) {
  server::RequestDefaults& defaults = model.defaults;
  options.group("Replies, where a request does not say");
  options.add("--n-predict,-n,--predict,--max-tokens", "N", "The most tokens in a reply, thinking included",
              limit_into(defaults.max_tokens));
  options.add("--reasoning,-rea,--thinking", "on|off|auto", "Thinking; auto leaves it to the template",
              [&defaults](const std::string& text) {
                defaults.thinking = lower_case(text) == "auto" ? std::nullopt : std::optional(parse_boolean(text));
              });
  options.add("--reasoning-effort", "LEVEL", "none, minimal, low, medium, high, xhigh or max",
              [&defaults](const std::string& text) {
                const std::vector<std::string_view> levels{"none", "minimal", "low", "medium", "high", "xhigh", "max"};
                defaults.effort = levels[parse_choice(text, levels)];
              });
  options.add("--reasoning-budget", "N", "The most tokens of thinking", limit_into(defaults.thinking_budget));
  options.add("--reasoning-budget-message", "TEXT", "Ends thinking that has used its budget",
              text_into(defaults.budget_message));
  options.add("--reasoning-format", "auto|none", "none leaves thinking in the answer",
              [&defaults](const std::string& text) {
                defaults.separate_reasoning = parse_choice(text, {"none", "auto", "deepseek"}) != 0;
              });
  options.add("--loop-window", "N", "Tokens of pure repetition that end thinking; 0 is off (800)",
              integer_into(defaults.loop_window, 0, 1 << 20));
  options.add("--chat-template-file", "FILE", "A Jinja template in place of the model's",
              [&model](const std::string& path) {
                model.chat_template = read_text_file(path);
                if (trim(model.chat_template).empty()) fail("{} is empty", path);
              });
  options.add("--chat-template-kwargs", "JSON", "Variables for the template", [&defaults](const std::string& text) {
    defaults.template_variables = server::to_text(server::parse_object(text, "the value"));
  });
  declare_sampling(options, defaults.sampling);
}

void declare_ignored(Options& options, std::string_view names, std::string value_name, std::string reason) {
  const std::string name(names.substr(0, names.find(',')));
  Option& option = options.add(names, std::move(value_name), "", [name, reason](const std::string& /*text*/) {
    if (!reason.empty()) spdlog::warn("{} is ignored: {}", name, reason);
  });
  option.group.clear();
}

HubOptions terminal_hub_options() {
  HubOptions hub = HubOptions::from_environment();
  const auto bar = std::make_shared<ProgressBar>(ProgressBar::Unit::bytes);
  hub.progress = [bar](const PullProgress& progress) {
    bar->show(progress.file, progress.done_bytes, progress.total_bytes);
  };
  hub.notice = [bar](const std::string& sentence) {
    bar->end_line();
    spdlog::warn("{}", sentence);
  };
  return hub;
}

void locate_model(server::ModelSettings& model) {
  model.location = resolve_model(model.location, terminal_hub_options());
  if (!model.draft_location.empty()) model.draft_location = resolve_model(model.draft_location, terminal_hub_options());
}

}  // namespace pergola
