#pragma once

#include <spdlog/spdlog.h>

#include <atomic>
#include <cstdint>
#include <string_view>

namespace pergola::lab {

// What a soak has done so far. All its threads add to one.
struct Tally {
  using Count = std::atomic<int64_t>;

  Count requests = 0;
  Count checked = 0;
  Count parted = 0;
  Count cancelled = 0;
  Count dropped = 0;
  Count read_slowly = 0;
  Count switches = 0;
  Count prompt_tokens = 0;
  Count cached_tokens = 0;
  Count drafted_tokens = 0;
  Count accepted_tokens = 0;
  Count tool_calls = 0;
  Count faults = 0;
  std::atomic<double> drift = 0;  // The greatest.

  void add_drift(double seen) {
    for (double known = drift; seen > known && !drift.compare_exchange_weak(known, seen);) continue;
  }

  void add_fault(std::string_view description) {
    constexpr int most_logged = 20;
    if (++faults <= most_logged) spdlog::error("after {} requests: {}", requests.load(), description);
  }
};

}  // namespace pergola::lab
