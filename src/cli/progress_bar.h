#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string_view>

namespace pergola {

// On standard error: one line that redraws itself in a terminal, and a line now and then in a log.
class ProgressBar {
 public:
  enum class Unit : uint8_t { bytes, steps };

  explicit ProgressBar(Unit unit) : unit_(unit) {}
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { end_line(); }

  // Cheap enough to call at any rate.
  void show(std::string_view label, uint64_t done, uint64_t total);
  // Lets other output start on a line of its own.
  void end_line();

 private:
  using Clock = std::chrono::steady_clock;

  Unit unit_;
  std::optional<Clock::time_point> start_;
  uint64_t done_at_start_ = 0;  // Work that was resumed says nothing of the rate.
  uint64_t done_when_drawn_ = 0;
  Clock::time_point drawn_;
  bool line_open_ = false;
};

}  // namespace pergola
