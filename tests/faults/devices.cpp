// Takes the place of backend/device.cpp in a copy of the program. A fault lasts while a file of its name is in the
// folder that PERGOLA_FAULTS names.

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <thread>

#include "backend/cpu/entry.h"
#include "core/error.h"
#include "engine/support/faulty_backend.h"

namespace pergola {
namespace {

bool has_fault(const char* name) {
  const char* folder = std::getenv("PERGOLA_FAULTS");
  return folder != nullptr && std::filesystem::exists(std::filesystem::path(folder) / name);
}

void never_return() {
  while (true) pause();
}

// Like a wedged GPU, one that has failed in a step cannot be freed.
class Device {
 public:
  ~Device() {
    if (wedged_) never_return();
  }

  void wait() {
    if (std::this_thread::get_id() == loader_) return;
    if (has_fault("silence")) never_return();
    if (has_fault("slow-step")) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    wedged_ = wedged_ || has_fault("failed-step");
    if (wedged_) throw DeviceError("the device missed its deadline");
  }

 private:
  std::thread::id loader_ = std::this_thread::get_id();
  bool wedged_ = false;
};

}  // namespace

std::vector<GpuInfo> list_gpus() { return {}; }

std::unique_ptr<Backend> make_backend(const BackendOptions& options) {
  if (has_fault("failed-start")) throw DeviceError("the device did not start");
  return std::make_unique<testing::FaultyBackend>(
      cpu::make_backend(options), [device = std::make_shared<Device>()] { device->wait(); },
      [] { return has_fault("lost-copies"); });
}

}  // namespace pergola
