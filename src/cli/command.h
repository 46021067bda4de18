#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "cli/options/options.h"

namespace pergola {

// Runs a command once its options are set, and gives the exit status.
using Action = std::function<int()>;

struct Command {
  std::string_view name;
  std::string_view summary;
  // Adds the command's options. The action owns the settings that they write to.
  Action (*declare)(Options& options);
};

// Parses the command line, and the TOML file that --config names, and runs the chosen command.
int run_command_line(const std::vector<Command>& commands, const std::vector<std::string>& arguments);

// Each is one file in commands/, and one line in main.cpp.
Action declare_serve(Options& options);
Action declare_run(Options& options);
Action declare_pull(Options& options);
Action declare_plan(Options& options);
Action declare_convert(Options& options);
Action declare_bench(Options& options);
Action declare_eval(Options& options);

}  // namespace pergola
