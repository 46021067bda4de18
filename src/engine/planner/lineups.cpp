#include "engine/planner/lineups.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/error.h"

namespace pergola {
namespace {

bool is_gpu(const DeviceProfile& device) { return device.kind == DeviceKind::cuda; }

Lineup free_lineup(std::vector<DeviceProfile> devices) {
  std::vector<int> counts(devices.size());
  return {std::move(devices), std::move(counts)};
}

// Leaves out the devices whose share is less than a layer.
Lineup shared_lineup(const std::vector<DeviceProfile>& devices, const std::vector<double>& shares, int layer_count) {
  if (shares.size() != devices.size()) fail("-ts gives {} shares for {} devices", shares.size(), devices.size());
  const double sum = std::accumulate(shares.begin(), shares.end(), 0.0);
  if (!(sum > 0 && std::isfinite(sum)) || std::ranges::min(shares) < 0)
    fail("-ts needs shares of 0 or more, and one above 0");
  Lineup lineup;
  double running_sum = 0;
  int placed = 0;
  for (size_t index = 0; index < devices.size(); ++index) {
    running_sum += shares[index];
    const int end = static_cast<int>(std::lround(layer_count * running_sum / sum));
    if (end == placed) continue;
    lineup.devices.push_back(devices[index]);
    lineup.layer_counts.push_back(end - placed);
    placed = end;
  }
  return lineup;
}

// The CPU takes the first layers, so that the head and the drafts stay on a GPU.
Lineup after_cpu(const DeviceProfile& cpu, int cpu_layers, Lineup lineup) {
  lineup.devices.insert(lineup.devices.begin(), cpu);
  lineup.layer_counts.insert(lineup.layer_counts.begin(), cpu_layers);
  return lineup;
}

// Each GPU alone, then more and more of the fastest, with the fastest last, where the head is.
std::vector<Lineup> gpu_lineups(std::vector<DeviceProfile> gpus, bool single) {
  std::ranges::stable_sort(gpus, std::greater(), &DeviceProfile::bytes_per_second);
  std::vector<Lineup> lineups;
  for (const DeviceProfile& gpu : gpus) lineups.push_back(free_lineup({gpu}));
  for (auto count = 2; !single && count <= std::ssize(gpus); ++count) {
    lineups.push_back(free_lineup({gpus.rend() - count, gpus.rend()}));
  }
  return lineups;
}

}  // namespace

std::vector<Lineup> possible_lineups(const std::vector<DeviceProfile>& devices, const EngineOptions& options,
                                     int layer_count) {
  std::vector<DeviceProfile> gpus;
  std::ranges::copy_if(devices, std::back_inserter(gpus), is_gpu);
  const auto cpu = std::ranges::find_if_not(devices, is_gpu);
  const int cpu_layers = options.gpu_layers >= 0 && !gpus.empty() ? std::max(layer_count - *options.gpu_layers, 0) : 0;
  const bool has_shares = !options.layer_shares.empty();
  if (cpu_layers > 0 && cpu == devices.end())
    fail("-ngl {} leaves layers for the CPU, which --devices omits", *options.gpu_layers);

  // Cards that are only planned for stand for a machine, in which the planner has its usual choice.
  const bool is_named = !options.devices.empty() && std::ranges::all_of(devices, &DeviceProfile::present);
  if (is_named && cpu_layers == 0 && !options.single_gpu) {
    if (has_shares) return {shared_lineup(devices, options.layer_shares, layer_count)};
    if (std::ssize(devices) > layer_count)
      fail("{} devices are more than the model's {} layers", devices.size(), layer_count);
    return {free_lineup(devices)};
  }
  if (gpus.empty() || cpu_layers == layer_count) return {free_lineup({*cpu})};

  std::vector<Lineup> lineups = has_shares
                                    ? std::vector{shared_lineup(gpus, options.layer_shares, layer_count - cpu_layers)}
                                    : gpu_lineups(gpus, options.single_gpu);
  if (cpu_layers > 0) {
    for (Lineup& lineup : lineups) lineup = after_cpu(*cpu, cpu_layers, lineup);
  } else if (cpu != devices.end() && !(options.gpu_layers >= 0) && !has_shares) {
    lineups.push_back(after_cpu(*cpu, 0, options.single_gpu ? lineups.front() : lineups.back()));
    lineups.push_back(free_lineup({*cpu}));
  }
  return lineups;
}

}  // namespace pergola
