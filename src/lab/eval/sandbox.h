#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace pergola::lab {

// Runs a program that nobody has read with the system's Python, under bubblewrap: no network, no files but /usr and the
// libraries (read-only), no environment, no new processes or threads, 512 MiB and a few seconds. Gives the start of
// what it printed, or nothing if it failed.
std::optional<std::string> run_sandboxed(std::string_view program, int cpu_seconds = 5);

// Fails, saying what is missing, unless a program can be run so. There is no way to run one without the sandbox.
void require_sandbox();

}  // namespace pergola::lab
