#pragma once

#include <span>
#include <string>

namespace pergola::lab {

// What a process holds, and could leak.
struct Usage {
  double host_mebibytes = 0;  // Resident, without mapped files.
  double gpu_mebibytes = 0;
  double descriptors = 0;
  double threads = 0;

  // Keeps the greater of each.
  void include(const Usage& other);
};

// This process's, without the GPUs.
Usage read_usage();

// Names what is clearly greater in the last third of a run's peaks than in the middle third; empty if nothing is. The
// first third fills the caches.
std::string find_growth(std::span<const Usage> peaks);

}  // namespace pergola::lab
