#include "cli/command.h"

#include <spdlog/spdlog.h>

namespace pergola {
namespace {

void declare_logging(Options& options) {
  const auto level_switch = [](spdlog::level::level_enum level) {
    return [level](const std::string& text) {
      if (parse_boolean(text)) spdlog::set_level(level);
    };
  };
  options.group("General");
  options.add("--verbose,-v", "", "Log more; never a prompt", level_switch(spdlog::level::debug));
  options.add("--quiet,-q", "", "Log only warnings and errors", level_switch(spdlog::level::warn));
}

}  // namespace

const std::vector<Command>& all_commands() {
  static const std::vector<Command> commands{
      {"serve", "The API server and the chat page", declare_serve},
      {"run", "Chat in the terminal, or answer one prompt", declare_run},
      {"pull", "Download a model from Hugging Face", declare_pull},
      {"plan", "Show what goes where and what fits, without loading", declare_plan},
      {"convert", "Quantize a model to EXL3", declare_convert},
      {"bench", "Measure speed, beside the roofline", declare_bench},
      {"eval", "Measure quality: KL and perplexity, needles, loops, tasks, A/B", declare_eval},
      {"soak", "Run hard traffic for a long time, checking answers and memory", declare_soak},
      {"completion", "Print a shell's completion script", declare_completion},
  };
  return commands;
}

Action declare_all_options(const Command& command, Options& options) {
  Action action = command.declare(options);
  declare_logging(options);
  options.add("--config", "FILE", "Read options from a TOML file; the command line overrides it", {});
  return action;
}

}  // namespace pergola
