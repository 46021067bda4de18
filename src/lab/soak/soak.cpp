#include "lab/soak/soak.h"

#include <cstdio>
#include <future>
#include <list>
#include <thread>

#include "lab/soak/agent.h"
#include "lab/soak/usage.h"

namespace pergola::lab {
namespace {

// After each part the traffic stops, and the engine must come to rest.
constexpr int part_count = 12;
constexpr int least_requests_for_growth = 1500;
constexpr std::chrono::milliseconds tick{50};
constexpr std::string_view table_line = "| {:>8} | {:>7} | {:>6} | {:>8} | {:>7} | {:>11} | {:>7} |\n";

class Soak {
 public:
  Soak(const Target& target, const SoakSettings& settings) : target_(target), settings_(settings) {
    const Json listed = target.client().call("/v1/models", nullptr);
    for (const Field& model : Field(listed)["data"].items()) models_.push_back(model["id"].text());
    for (int index = 0; index < settings.agents; ++index) {
      workers_.emplace_back(
          Agent(target.client(), Dice(settings.seed, index), target.context(), settings.tolerance, tally_));
    }
  }

  bool run() {
    fmt::print(table_line, "requests", "seconds", "faults", "host MiB", "GPU MiB", "descriptors", "threads");
    fmt::print(table_line, "-------:", "------:", "-----:", "-------:", "------:", "----------:", "------:");
    std::vector<Usage> peaks;
    for (int part = 1; part <= part_count; ++part) {
      Usage& peak = peaks.emplace_back(run_until(static_cast<double>(part) / part_count));
      await_rest();
      // Asking the driver would disturb a running step.
      peak.gpu_mebibytes = static_cast<double>(target_.gpu_bytes_in_use().value_or(0) >> 20);
      fmt::print(table_line, tally_.requests.load(), std::lround(now_seconds() - start_), tally_.faults.load(),
                 std::lround(peak.host_mebibytes), peak.gpu_mebibytes, peak.descriptors, peak.threads);
      std::fflush(stdout);
    }
    summarise(judge_growth(peaks));
    return tally_.faults == 0;
  }

 private:
  struct Worker {
    Agent agent;
    std::atomic<double> busy_since = INFINITY;
  };

  double progress() const {
    return std::max(settings_.requests > 0 ? static_cast<double>(tally_.requests) / settings_.requests : 0,
                    settings_.seconds > 0 ? (now_seconds() - start_) / settings_.seconds : 0);
  }

  // Requests for the old model are still on their way when the first for the new one comes.
  void switch_if_due() {
    int64_t done = tally_.switches;
    if (settings_.switch_every == 0 || tally_.requests / settings_.switch_every <= done) return;
    if (tally_.switches.compare_exchange_strong(done, done + 1) && models_.size() == 1) {
      target_.client().call("/models/unload", Json::object());
    }
  }

  void work(Worker& worker, double end) {
    while (progress() < end) {
      worker.busy_since = now_seconds();
      try {
        switch_if_due();
        worker.agent.act(models_[tally_.switches % models_.size()]);
      } catch (const std::exception& error) {
        tally_.add_fault(error.what());
      }
    }
    worker.busy_since = INFINITY;
  }

  // Gives the peak of what the process held.
  Usage run_until(double end) {
    std::vector<std::future<void>> running;
    for (Worker& worker : workers_) running.push_back(std::async(std::launch::async, [&] { work(worker, end); }));
    Usage peak = read_usage();
    for (const std::future<void>& one : running) {
      while (one.wait_for(tick) != std::future_status::ready) {
        look_at_engine();
        peak.include(read_usage());
        for (const Worker& worker : workers_) end_if_hung(worker.busy_since, "a request has had no answer");
      }
    }
    return peak;
  }

  void await_rest() {
    for (const double since = now_seconds();; std::this_thread::sleep_for(tick)) {
      const EngineStatus status = look_at_engine();
      if (status.running + status.queued + status.cache.pages_in_use == 0) return;
      end_if_hung(since, "the engine has held requests or pages without a client");
    }
  }

  EngineStatus look_at_engine() {
    target_.check();
    EngineStatus status = target_.engine_status().value_or(EngineStatus());
    // Each load counts from zero.
    pauses_ += status.suspensions - (status.suspensions < pauses_of_load_ ? 0 : pauses_of_load_);
    pauses_of_load_ = status.suspensions;
    host_cache_bytes_ = std::max(host_cache_bytes_, status.cache.host_bytes);
    return status;
  }

  void end_if_hung(double since, std::string_view what) {
    longest_wait_ = std::max(longest_wait_, now_seconds() - since);
    if (longest_wait_ <= settings_.patience_seconds) return;
    const EngineStatus status = look_at_engine();
    spdlog::critical("a hang after {} requests: {} for {} s, with {} running, {} queued and {} pages in use",
                     tally_.requests.load(), what, settings_.patience_seconds, status.running, status.queued,
                     status.cache.pages_in_use);
    std::fflush(stdout);
    std::_Exit(1);  // Nothing that is stuck can be joined.
  }

  std::string judge_growth(const std::vector<Usage>& peaks) {
    // Each third must have seen every model.
    const int64_t cycle = settings_.switch_every * std::ssize(models_);
    const int64_t least = std::max<int64_t>(least_requests_for_growth, 3 * cycle);
    if (tally_.requests < least) return fmt::format("not judged in under {} requests", least);
    const std::string growth = find_growth(peaks);
    if (growth.empty()) return "flat";
    tally_.add_fault("the process grew " + growth);
    return "grew " + growth;
  }

  void summarise(std::string_view memory) const {
    const Tally& tally = tally_;
    fmt::print("\nTraffic: {} cancelled, {} dropped, {} read slowly; {} tool calls; {} model switches\n",
               tally.cancelled.load(), tally.dropped.load(), tally.read_slowly.load(), tally.tool_calls.load(),
               tally.switches.load());
    fmt::print("Cache: {} of {} prompt tokens found; up to {} in host memory; {} pauses for lack of pages\n",
               tally.cached_tokens.load(), tally.prompt_tokens.load(), format_bytes(host_cache_bytes_), pauses_);
    fmt::print("Drafts: {} of {} tokens accepted\n", tally.accepted_tokens.load(), tally.drafted_tokens.load());
    fmt::print("Answers: {} checked, {} parted at a near-tie; log-probabilities within {:.3f}\n", tally.checked.load(),
               tally.parted.load(), tally.drift.load());
    fmt::print("Longest wait: {:.1f} s\n", longest_wait_);
    fmt::print("Memory: {}\n{}: {} faults in {} requests\n", memory, tally.faults == 0 ? "Passed" : "Failed",
               tally.faults.load(), tally.requests.load());
  }

  const Target& target_;
  const SoakSettings& settings_;
  const double start_ = now_seconds();
  std::vector<std::string> models_;
  Tally tally_;
  std::list<Worker> workers_;
  double longest_wait_ = 0;
  uint64_t pauses_ = 0;
  uint64_t pauses_of_load_ = 0;
  size_t host_cache_bytes_ = 0;
};

}  // namespace

bool run_soak(const Target& target, const SoakSettings& settings) {
  if (target.context() < least_soak_context) fail("a soak needs a context of {} tokens or more", least_soak_context);
  return Soak(target, settings).run();
}

}  // namespace pergola::lab
