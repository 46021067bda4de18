#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include "cli/command.h"

int main(int count, char** arguments) {
  using namespace pergola;
  // Standard output is for results alone.
  spdlog::set_default_logger(spdlog::stderr_color_mt("pergola"));
  spdlog::set_pattern("%H:%M:%S %^%L%$ %v");
  const std::vector<Command> commands{
      {"serve", "The API server and the chat page", declare_serve},
      {"run", "Chat in the terminal, or answer one prompt", declare_run},
      {"pull", "Download a model from Hugging Face", declare_pull},
      {"plan", "Show what goes where and what fits, without loading", declare_plan},
      {"convert", "Quantize a model to EXL3, on the CPU", declare_convert},
      {"bench", "Measure speed, beside the roofline", declare_bench},
      {"eval", "Measure quality: KL and perplexity, needles, loops, tasks, A/B", declare_eval},
  };
  try {
    return run_command_line(commands, {arguments + 1, arguments + count});
  } catch (const std::exception& error) {
    fmt::print(stderr, "pergola: {}\n", error.what());
    return 1;
  }
}
