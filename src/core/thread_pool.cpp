#include "core/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <fstream>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "core/numeric.h"

namespace pergola {
namespace {

constexpr size_t cache_line = 64;

int physical_core_count() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return static_cast<int>(std::thread::hardware_concurrency());
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::string siblings = std::to_string(cpu);
    std::ifstream("/sys/devices/system/cpu/cpu" + siblings + "/topology/thread_siblings_list") >> siblings;
    cores.insert(siblings);
  }
  return static_cast<int>(cores.size());
}

// A container's quota of processor time hides behind an affinity mask of the whole machine.
int usable_core_count() {
  int64_t count = physical_core_count();
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    count = std::min(count, divide_up(quota, period));
  }
  return static_cast<int>(std::max<int64_t>(count, 1));
}

// Polls for about as long as a sleep and a wake would cost. Yielding hands the core to whoever has real work when
// there are more threads than cores.
template <typename Condition>
bool spin_until(const Condition& condition) {
  constexpr int polls_per_yield = 256;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  do {
    for (int poll = 0; poll < polls_per_yield; ++poll) {
      if (condition()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

// A loop ends when its indices are done, not when every worker has looked in: a worker reads the loop's description
// only while it holds an index, so one that sleeps through a loop delays nobody.
struct ThreadPool::State {
  alignas(cache_line) std::atomic<int64_t> unclaimed = 0;
  size_t count = 0;
  const void* body = nullptr;
  Call call = nullptr;

  alignas(cache_line) std::atomic<int64_t> unfinished = 0;
  std::atomic<bool> caller_sleeps = false;

  alignas(cache_line) std::atomic<int> sleeper_count = 0;
  std::atomic<uint32_t> alarm = 0;
  std::atomic<bool> stopping = false;

  std::mutex failure_mutex;
  std::exception_ptr failure;
  std::vector<std::jthread> workers;

  ~State() {
    stopping = true;
    wake_workers();
  }

  void wake_workers() {
    ++alarm;
    alarm.notify_all();
  }

  void drain(int thread) {
    int64_t finished = 0;
    for (int64_t ticket = unclaimed--; ticket > 0; ticket = unclaimed--) {
      try {
        call(body, count - ticket, thread);
      } catch (...) {
        const std::scoped_lock lock(failure_mutex);
        if (!failure) failure = std::current_exception();
      }
      ++finished;
    }
    if (finished > 0 && (unfinished -= finished) == 0 && caller_sleeps) unfinished.notify_one();
  }

  void serve(int thread) {
    const auto needed = [this] { return unclaimed > 0 || stopping; };
    while (!stopping) {
      if (!spin_until(needed)) {
        const uint32_t last_alarm = alarm;
        ++sleeper_count;
        if (!needed()) alarm.wait(last_alarm);
        --sleeper_count;
      }
      drain(thread);
    }
  }

  void await_stragglers() {
    if (spin_until([this] { return unfinished == 0; })) return;
    caller_sleeps = true;
    for (int64_t left = unfinished; left != 0; left = unfinished) unfinished.wait(left);
    caller_sleeps = false;
  }
};

ThreadPool::ThreadPool(int thread_count) : state_(std::make_unique<State>()) {
  if (thread_count <= 0) thread_count = usable_core_count();
  for (int thread = 1; thread < thread_count; ++thread) {
    state_->workers.emplace_back([state = state_.get(), thread] { state->serve(thread); });
  }
}

ThreadPool::~ThreadPool() = default;

int ThreadPool::thread_count() const { return static_cast<int>(state_->workers.size()) + 1; }

void ThreadPool::run(size_t count, const void* body, Call call) {
  if (count == 0) return;
  if (count == 1) {
    call(body, 0, 0);
    return;
  }
  State& state = *state_;
  state.count = count;
  state.body = body;
  state.call = call;
  state.unfinished = static_cast<int64_t>(count);
  state.unclaimed = static_cast<int64_t>(count);
  if (state.sleeper_count > 0) state.wake_workers();
  state.drain(0);
  state.await_stragglers();
  if (state.failure) std::rethrow_exception(std::exchange(state.failure, nullptr));
}

}  // namespace pergola
