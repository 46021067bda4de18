#include "cli/progress_bar.h"

#include <fmt/format.h>
#include <unistd.h>

#include <utility>

#include "engine/options.h"

namespace pergola {

void ProgressBar::show(std::string_view label, uint64_t done, uint64_t total) {
  static const bool terminal = isatty(STDERR_FILENO) != 0;
  const Clock::time_point now = Clock::now();
  if (!start_) {
    start_ = now;
    done_at_start_ = done;
  } else if (done == done_when_drawn_ ||
             (done < total && now - drawn_ < std::chrono::milliseconds(terminal ? 100 : 5000))) {
    return;
  }
  drawn_ = now;
  done_when_drawn_ = done;

  constexpr size_t width = 20;
  const double share = total == 0 ? 1 : std::min(1.0, static_cast<double>(done) / static_cast<double>(total));
  std::string line = fmt::format("{:<22.22} [{:<{}}] {:3.0f}% of {}", label, std::string(share * width, '='), width,
                                 100 * share, unit_ == Unit::bytes ? format_bytes(total) : std::to_string(total));
  const double seconds = std::chrono::duration<double>(now - *start_).count();
  if (seconds >= 1 && done > done_at_start_ && done < total) {
    const auto left = static_cast<int64_t>(seconds * (total - done) / (done - done_at_start_));
    line += fmt::format(", {}:{:02} left", left / 60, left % 60);
  }
  fmt::print(stderr, fmt::runtime(terminal ? "\r{}\x1b[K" : "{}\n"), line);
  line_open_ = terminal;
  if (done >= total) end_line();
}

void ProgressBar::end_line() {
  if (std::exchange(line_open_, false)) std::fputc('\n', stderr);
}

}  // namespace pergola
