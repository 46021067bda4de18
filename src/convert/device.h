#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "convert/arithmetic.h"
#include "engine/options.h"
#include "formats/model_config.h"

namespace pergola::convert {

// Where a stream waits between blocks.
enum class Home : uint8_t { device, host };

// The one GPU, or the CPU, that a conversion runs on.
class Device {
 public:
  // The roomiest GPU among `choices`, or else the CPU. No choices stand for all that are here.
  Device(const std::vector<DeviceChoice>& choices, int thread_count);

  const std::string& name() const { return name_; }
  const BackendOptions& backend() const { return backend_; }
  size_t capacity() const { return capacity_; }
  Arithmetic& arithmetic() const { return *arithmetic_; }

  // The device, if streams of `bytes` in all fit there beside the work on any one block.
  Home home_for(size_t bytes, const ModelConfig& config) const;

 private:
  std::string name_;
  BackendOptions backend_;
  size_t capacity_ = 0;
  std::unique_ptr<Arithmetic> arithmetic_;
};

}  // namespace pergola::convert
