#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"

namespace pergola {

enum class DeviceKind : uint8_t { cpu, cuda };

struct GpuInfo {
  int index = 0;
  std::string name;
  size_t total_bytes = 0;
  size_t free_bytes = 0;     // With this process's context already on it.
  size_t context_bytes = 0;  // What the driver, the kernels' code and recorded steps take beside a back end's reserve.
  double bytes_per_second = 0;  // Nominal memory bandwidth.
  std::vector<int> peers;       // The GPUs whose memory the driver says that it can read, itself among them.
};

// Empty without a driver, or in a build without CUDA.
std::vector<GpuInfo> list_gpus();

struct BackendOptions {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;                  // CUDA: which card.
  int thread_count = 0;           // CPU: 0 means all physical cores.
  bool dependent_launch = true;   // CUDA: overlap kernels, where the card can.
  bool eight_bit_prefill = true;  // CUDA: 8-bit arithmetic for long prompts, for weights of about 4 bits and below.
  bool peer_access = true;        // Read other devices' memory directly where that works, and not through the host's.
  double deadline_seconds = 60;   // For any one wait.
};

std::unique_ptr<Backend> make_backend(const BackendOptions& options);

}  // namespace pergola
