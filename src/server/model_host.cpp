#include "server/model_host.h"

#include <malloc.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>

#include "core/strings.h"
#include "server/http/http.h"

namespace pergola::server {
namespace {

namespace fs = std::filesystem;

// Vision towers, draft heads and the later parts of a split file lie beside models, and are none themselves.
bool is_gguf_model(const fs::path& path) {
  const std::string name = lower_case(path.filename().string());
  const bool later_part = name.find("-of-0") != std::string::npos && name.find("-00001-of-") == std::string::npos;
  return name.ends_with(".gguf") && name.find("mmproj") == std::string::npos && !name.starts_with("mtp-") &&
         !later_part;
}

// Names to locations: model folders, and GGUF files at the top or one folder down.
std::map<std::string, std::string> scan(const fs::path& folder, int depth = 1) {
  std::map<std::string, std::string> found;
  std::error_code ignored;  // An unreadable folder holds no models.
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const fs::path& path = entry.path();
    if (is_gguf_model(path)) {
      const std::string stem = path.stem();
      found.emplace(stem.substr(0, stem.find("-00001-of-")), path);
    } else if (depth > 0 && entry.is_directory(ignored)) {
      auto inner = scan(path, depth - 1);
      if (inner.empty() && fs::exists(path / "config.json", ignored)) inner.emplace(path.filename(), path);
      found.merge(inner);
    }
  }
  return found;
}

bool same_place(const std::string& first, const std::string& second) {
  std::error_code ignored;
  return fs::equivalent(first, second, ignored);
}

}  // namespace

ModelHost::ModelHost(ModelSettings settings, fs::path folder)
    : folder_(std::move(folder)), initial_(std::make_shared<ModelSettings>([&] {
        if (!folder_.empty() && !fs::is_directory(folder_)) fail("--models-dir: {} is not a folder", folder_.string());
        for (const auto& [name, location] : scan(folder_)) {
          if (settings.name.empty() && same_place(location, settings.location)) settings.name = name;
        }
        if (settings.name.empty() && !settings.location.empty()) {
          settings.name = open_checkpoint(settings.location)->name();
        }
        return settings;
      }())) {
  if (!initial_->location.empty()) latest_ = initial_;
}

ModelHost::Target ModelHost::find(const std::string& name) const {
  const std::string wanted = lower_case(trim(name));
  {
    const std::lock_guard lock(mutex_);
    std::vector<Target> known{arriving_.value_or(nullptr), latest_, initial_};
    for (const auto& waiter : waiters_) known.insert(known.begin(), waiter->target);
    for (const Target& target : known) {
      if (target && !target->location.empty() && lower_case(target->name) == wanted) return target;
    }
  }
  for (const auto& [candidate, location] : scan(folder_)) {
    if (lower_case(candidate) != wanted) continue;
    auto target = std::make_shared<ModelSettings>(*initial_);
    target->name = candidate;
    target->location = location;
    target->draft_location.clear();
    target->vision.tower_location.clear();
    return target;
  }
  return nullptr;
}

ModelHost::Lease ModelHost::acquire(const std::string& name, const Patience& patience) {
  Target target = find(name);
  if (!target) {
    const std::lock_guard lock(mutex_);
    target = arriving_ && *arriving_ ? *arriving_ : latest_;
  }
  if (!target) throw RequestError("model", "model must be one of the names that /v1/models lists, as none is loaded");
  return wait_for(target, patience);
}

void ModelHost::load(const std::string& name, const std::function<void(EngineOptions&)>& adjust,
                     const Patience& patience) {
  Target target = find(name);
  if (!target) throw http::Refusal(404, "no model has that name; /v1/models lists them");
  if (adjust) {
    auto adjusted = std::make_shared<ModelSettings>(*target);
    adjust(adjusted->engine);
    target = adjusted;
  }
  wait_for(target, patience);
}

void ModelHost::unload(const std::string& name, const Patience& patience) {
  if (!name.empty()) {
    const Target target = find(name);
    if (!target) throw http::Refusal(404, "no model has that name; /v1/models lists them");
    const std::lock_guard lock(mutex_);
    if (target != latest_ && target != arriving_) return;
  }
  wait_for(nullptr, patience);
  const std::lock_guard lock(mutex_);
  sleeping_ = false;
}

void ModelHost::sleep_if_idle(std::chrono::seconds limit) {
  const std::lock_guard lock(mutex_);
  if (!model_ || arriving_ || lease_count_ > 0 || !waiters_.empty()) return;
  if (std::chrono::steady_clock::now() - last_use_ < limit) return;
  sleeping_ = true;
  replace(std::make_shared<Waiter>());
}

ModelHost::Lease ModelHost::wait_for(const Target& target, const Patience& patience) {
  std::unique_lock lock(mutex_);
  const auto waiter = waiters_.emplace_back(std::make_shared<Waiter>(target));
  const auto leave = [&] {
    waiters_.remove(waiter);
    changed_.notify_all();
  };
  while (!waiter->failure) {
    if (waiters_.front() == waiter && !arriving_) {
      if (target ? model_ && latest_ == target : !model_) break;
      // Freeing a wedged device's memory may never return, and the failure would go with its model.
      if (const std::string fault = device_failure_locked(); !fault.empty()) {
        leave();
        throw DeviceError(fault);
      }
      if (lease_count_ == 0) replace(waiter);
    }
    changed_.wait_for(lock, std::chrono::milliseconds(50));
    lock.unlock();
    try {
      if (patience) patience();
    } catch (...) {
      lock.lock();
      leave();
      throw;
    }
    lock.lock();
  }
  leave();
  if (waiter->failure) std::rethrow_exception(waiter->failure);
  if (!target) return nullptr;
  ++lease_count_;
  return {model_.get(), [this](const LoadedModel* /*model*/) {
            const std::lock_guard release_lock(mutex_);
            --lease_count_;
            last_use_ = std::chrono::steady_clock::now();
            changed_.notify_all();
          }};
}

// Called with the mutex held and no lease out.
void ModelHost::replace(const std::shared_ptr<Waiter>& waiter) {
  arriving_ = waiter->target;
  loader_ = std::jthread([this, waiter] {
    const Target& target = waiter->target;
    std::unique_ptr<LoadedModel> loaded;
    std::exception_ptr failure;
    std::string fault;
    try {
      // Files that do not open leave the old model as it is.
      const ModelFiles files = target ? open_model_files(*target) : ModelFiles();
      std::unique_ptr<LoadedModel> old;
      {
        const std::lock_guard lock(mutex_);
        old = std::move(model_);
      }
      if (old) spdlog::info("unloading {}", old->card()->name);
      old.reset();
      // The next engine's thread may get another of the allocator's arenas, and would never reuse what this one freed.
      malloc_trim(0);
      if (target) loaded = std::make_unique<LoadedModel>(files, *target);
    } catch (const DeviceError& error) {
      failure = std::current_exception();
      fault = error.what();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    const std::lock_guard lock(mutex_);
    load_fault_ = fault;
    for (const auto& other : waiters_) {
      if (other->target == target) other->failure = failure;
    }
    if (loaded) {
      card_ = loaded->card();
      model_ = std::move(loaded);
      latest_ = target;
      sleeping_ = false;
      last_use_ = std::chrono::steady_clock::now();
    }
    arriving_.reset();
    changed_.notify_all();
  });
}

std::vector<ModelHost::Entry> ModelHost::list() const {
  const std::map<std::string, std::string> scanned = scan(folder_);
  const std::lock_guard lock(mutex_);
  std::vector<Entry> entries;
  const auto add = [&](const std::string& name, const std::string& location) {
    if (location.empty() || std::ranges::find(entries, name, &Entry::name) != entries.end()) return;
    Entry& entry = entries.emplace_back(name, location);
    if (card_ && card_->name == name) {
      entry.card = card_;
      entry.state = model_ ? State::loaded : sleeping_ ? State::sleeping : State::unloaded;
    }
    if (arriving_ && *arriving_ && (*arriving_)->name == name) entry.state = State::loading;
  };
  if (latest_) add(latest_->name, latest_->location);
  add(initial_->name, initial_->location);
  for (const auto& [name, location] : scanned) add(name, location);
  return entries;
}

bool ModelHost::loading() const {
  const std::lock_guard lock(mutex_);
  return arriving_ ? *arriving_ != nullptr : latest_ && !card_;
}

std::shared_ptr<const ModelCard> ModelHost::card() const {
  const std::lock_guard lock(mutex_);
  return card_;
}

std::optional<EngineStatus> ModelHost::status() const {
  const std::lock_guard lock(mutex_);
  return model_ ? std::optional(model_->engine().status()) : std::nullopt;
}

std::string ModelHost::device_failure() const {
  const std::lock_guard lock(mutex_);
  return device_failure_locked();
}

std::string ModelHost::device_failure_locked() const {
  return load_fault_.empty() && model_ ? model_->engine().status().failure : load_fault_;
}

}  // namespace pergola::server
