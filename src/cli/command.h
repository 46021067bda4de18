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

const std::vector<Command>& all_commands();

// Adds the command's own options, and those that every command has.
Action declare_all_options(const Command& command, Options& options);

// Parses the command line, and the TOML file that --config names, and runs the chosen command.
int run_command_line(const std::vector<std::string>& arguments);

// Each is one file in commands/, and one line in command.cpp.
Action declare_serve(Options& options);
Action declare_run(Options& options);
Action declare_pull(Options& options);
Action declare_plan(Options& options);
Action declare_convert(Options& options);
Action declare_bench(Options& options);
Action declare_eval(Options& options);
Action declare_soak(Options& options);
Action declare_completion(Options& options);

}  // namespace pergola
