#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <iostream>

#include "cli/command.h"

int main(int count, char** arguments) {
  using namespace pergola;
  // Standard output is for results alone.
  spdlog::set_default_logger(spdlog::stderr_color_mt("pergola"));
  spdlog::set_pattern("%H:%M:%S %^%L%$ %v");
  std::cerr.setstate(std::ios::badbit);  // Only XGrammar writes there, and its warnings quote requests.
  try {
    return run_command_line({arguments + 1, arguments + count});
  } catch (const std::exception& error) {
    fmt::print(stderr, "pergola: {}\n", error.what());
    return 1;
  }
}
