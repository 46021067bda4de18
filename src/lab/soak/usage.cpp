#include "lab/soak/usage.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <vector>

namespace pergola::lab {
namespace {

struct Gauge {
  double Usage::* value;
  const char* name;
  double slack;  // With `share_of_slack`, by how much peaks differ when nothing leaks.
};

constexpr double share_of_slack = 0.02;
constexpr std::array<Gauge, 4> gauges{{{&Usage::host_mebibytes, "MiB of host memory", 16},
                                       {&Usage::gpu_mebibytes, "MiB of GPU memory", 16},
                                       {&Usage::descriptors, "descriptors", 16},
                                       {&Usage::threads, "threads", 16}}};

double count_entries(const char* folder) {
  return static_cast<double>(std::distance(std::filesystem::directory_iterator(folder), {}));
}

Usage greatest(std::span<const Usage> peaks) {
  Usage usage;
  for (const Usage& peak : peaks) usage.include(peak);
  return usage;
}

}  // namespace

void Usage::include(const Usage& other) {
  for (const Gauge& gauge : gauges) this->*gauge.value = std::max(this->*gauge.value, other.*gauge.value);
}

Usage read_usage() {
  double mapped_pages = 0;
  double resident_pages = 0;
  double file_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages >> file_pages;
  return {.host_mebibytes = (resident_pages - file_pages) * getpagesize() / (1 << 20),
          .descriptors = count_entries("/proc/self/fd"),
          .threads = count_entries("/proc/self/task")};
}

std::string find_growth(std::span<const Usage> peaks) {
  const size_t third = peaks.size() / 3;
  const Usage before = greatest(peaks.subspan(third, third));
  const Usage after = greatest(peaks.subspan(2 * third));
  std::vector<std::string> grown;
  for (const auto& [value, name, slack] : gauges) {
    if (after.*value <= before.*value * (1 + share_of_slack) + slack) continue;
    grown.push_back(fmt::format("from {:.0f} to {:.0f} {}", before.*value, after.*value, name));
  }
  return fmt::to_string(fmt::join(grown, ", and "));
}

}  // namespace pergola::lab
