#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <filesystem>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "server/generation/loaded_model.h"

namespace pergola::server {

// Holds one model at a time: the one that the server was started with, or one from its folder. Callers are served in
// order of arrival, and a model is replaced only when its last request has ended.
class ModelHost {
 public:
  // The model stays loaded while one of these lives.
  using Lease = std::shared_ptr<const LoadedModel>;
  // Called now and then while a caller waits. It throws to give up.
  using Patience = std::function<void()>;

  enum class State : uint8_t { unloaded, loading, loaded, sleeping };

  struct Entry {
    std::string name;
    std::string location;
    State state = State::unloaded;
    std::shared_ptr<const ModelCard> card;  // If it is the latest to have been loaded.
  };

  // The folder's models share `settings`, except for its location, name and draft file. Either path may be empty.
  ModelHost(ModelSettings settings, std::filesystem::path folder);

  // Any name that is not in `list` means the latest model, as clients send whatever name they were built with.
  Lease acquire(const std::string& name, const Patience& patience);
  // Refuses a name that is not in `list`. With `adjust`, the model is loaded afresh under the changed options.
  void load(const std::string& name, const std::function<void(EngineOptions&)>& adjust, const Patience& patience);
  // An empty name is the latest model. The next request loads it again.
  void unload(const std::string& name, const Patience& patience);
  void sleep_if_idle(std::chrono::seconds limit);

  // These never wait. The list starts with the latest model.
  std::vector<Entry> list() const;
  bool loading() const;
  std::shared_ptr<const ModelCard> card() const;
  std::optional<EngineStatus> status() const;
  // Not empty once a device has failed, in a step or in a load. No model is loaded or unloaded after that.
  std::string device_failure() const;

 private:
  using Target = std::shared_ptr<const ModelSettings>;  // Null stands for no model.

  struct Waiter {
    Target target;
    std::exception_ptr failure;
  };

  Target find(const std::string& name) const;
  Lease wait_for(const Target& target, const Patience& patience);
  void replace(const std::shared_ptr<Waiter>& waiter);
  std::string device_failure_locked() const;

  const std::filesystem::path folder_;
  const Target initial_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::list<std::shared_ptr<Waiter>> waiters_;
  Target latest_;
  std::shared_ptr<const ModelCard> card_;
  std::unique_ptr<LoadedModel> model_;  // Of latest_, or null.
  std::optional<Target> arriving_;
  std::string load_fault_;
  bool sleeping_ = false;
  int lease_count_ = 0;
  std::chrono::steady_clock::time_point last_use_;
  std::jthread loader_;
};

}  // namespace pergola::server
