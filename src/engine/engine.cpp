#include "engine/engine.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "core/error.h"
#include "engine/placements.h"
#include "engine/scheduler.h"
#include "engine/validation.h"
#include "model/model.h"

namespace pergola {
namespace {

// A request that comes during a piece of the cache's idle work must wait for it, and agents come back quickly.
constexpr std::chrono::milliseconds spill_delay{200};
constexpr std::chrono::seconds file_delay{5};

std::unique_ptr<CacheFiles> open_cache_files(const ModelFiles& files, const Plan& plan, const EngineOptions& options) {
  if (options.cache_directory.empty()) return nullptr;
  std::string key =
      fmt::format("{} {} {} {}", files.trunk->fingerprint(), files.trunk->config().attention.rotary.yarn_factor,
                  plan.mtp ? files.draft->fingerprint() : "", to_string(plan.kv_format));
  for (const StagePlan& stage : plan.stages) {
    if (!stage.experts_only) key += fmt::format(" {}:{}", static_cast<int>(stage.device.kind), stage.layer_count);
    if (stage.shard) key += fmt::format(":{}:{}", stage.shard->kv_heads.count, stage.shard->key_heads.count);
  }
  return std::make_unique<CacheFiles>(options.cache_directory, key, options.disk_cache_bytes);
}

}  // namespace

struct Engine::State {
  State(const ModelFiles& files, Plan planned, const EngineOptions& options, int tokens,
        std::unique_ptr<CacheFiles> cache_files)
      : plan(std::move(planned)),
        token_count(tokens),
        model(files, placements(plan, options), pool_shape(plan), token_count),
        scheduler(model, plan, options, token_count, std::move(cache_files), [this] { publish_status(); }) {
    publish_status();
  }

  template <typename Change>
  void post(const Change& change) {
    {
      const std::scoped_lock lock(mutex);
      change();
      has_mail = true;
    }
    wake.notify_one();
  }

  void publish_status() {
    const std::scoped_lock lock(mutex);
    scheduler.describe(status);
  }

  // Returns false once the engine is to stop.
  bool read_mail() {
    if (!has_mail) return true;
    std::unique_lock lock(mutex);
    has_mail = false;
    for (auto& sequence : std::exchange(arrivals, {})) scheduler.add(std::move(sequence));
    scheduler.describe(status);
    const std::vector<RequestId> cancelled = std::exchange(cancellations, {});
    const bool stops = stopping;
    lock.unlock();
    for (const RequestId request : cancelled) scheduler.cancel(request);
    return !stops;
  }

  bool await_mail(Clock::time_point deadline) {
    std::unique_lock lock(mutex);
    return wake.wait_until(lock, deadline, [this] { return has_mail.load(); });
  }

  void await_mail() {
    std::unique_lock lock(mutex);
    wake.wait(lock, [this] { return has_mail.load(); });
  }

  void rest() {
    // A fault in the last request's leftover work shows now, and not in the next request.
    model.wait();
    const Clock::time_point start = Clock::now();
    for (const bool write_files : {false, true}) {
      if (await_mail(start + (write_files ? file_delay : spill_delay))) return;
      while (!has_mail && scheduler.tidy(write_files)) publish_status();
    }
    // On the CPU, loading the vision tower takes little time beside a picture's.
    while (plan.stages.back().device.kind == DeviceKind::cuda && !has_mail && scheduler.warm_up()) continue;
    await_mail();
  }

  void serve() {
    while (read_mail()) {
      if (scheduler.is_idle()) {
        rest();
      } else {
        scheduler.step();
        publish_status();
      }
    }
    scheduler.cancel_all();
    if (saves_files) {
      while (scheduler.tidy(true)) continue;
    }
    model.wait();
  }

  void refuse_all(const std::string& failure) {
    spdlog::error("the engine has stopped: {}", failure);
    std::unique_lock lock(mutex);
    status.failure = failure;
    has_mail = true;
    lock.unlock();
    for (bool goes_on = true; goes_on;) {
      await_mail();
      goes_on = read_mail();
      scheduler.fail_all(failure);
    }
  }

  void work() {
    try {
      serve();
    } catch (const std::exception& error) {
      refuse_all(error.what());
    }
  }

  const Plan plan;
  const int token_count;
  bool saves_files = false;
  Model model;
  Scheduler scheduler;
  std::atomic<RequestId> last_id = 0;

  std::mutex mutex;
  std::condition_variable wake;
  std::atomic<bool> has_mail = false;
  std::vector<std::unique_ptr<Sequence>> arrivals;
  std::vector<RequestId> cancellations;
  bool stopping = false;
  EngineStatus status;

  std::thread thread;
};

Engine::Engine(const ModelFiles& files, const Plan& plan, const EngineOptions& options, int token_count)
    : state_(std::make_unique<State>(files, plan, options, token_count, open_cache_files(files, plan, options))) {
  state_->saves_files = !options.cache_directory.empty();
  state_->thread = std::thread(&State::work, state_.get());
}

Engine::~Engine() {
  state_->post([this] { state_->stopping = true; });
  state_->thread.join();
}

const Plan& Engine::plan() const { return state_->plan; }

RequestId Engine::submit(Request request, std::shared_ptr<Sink> sink) {
  validate(request, state_->plan.context, state_->token_count);
  const RequestId id = ++state_->last_id;
  // Its indexes are built here, on the caller's thread.
  auto sequence = std::make_unique<Sequence>(id, std::move(request), std::move(sink), state_->plan);
  state_->post([&] { state_->arrivals.push_back(std::move(sequence)); });
  return id;
}

void Engine::cancel(RequestId request) {
  state_->post([&] { state_->cancellations.push_back(request); });
}

EngineStatus Engine::status() const {
  const std::scoped_lock lock(state_->mutex);
  EngineStatus status = state_->status;
  status.queued += static_cast<int>(state_->arrivals.size());
  return status;
}

}  // namespace pergola
