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

double sum_of_shares(const std::vector<DeviceProfile>& devices, const std::vector<double>& shares) {
  if (shares.size() != devices.size()) fail("-ts gives {} shares for {} devices", shares.size(), devices.size());
  const double sum = std::accumulate(shares.begin(), shares.end(), 0.0);
  if (!(sum > 0 && std::isfinite(sum)) || std::ranges::min(shares) < 0)
    fail("-ts needs shares of 0 or more, and one above 0");
  return sum;
}

// Leaves out the devices whose share is less than a layer.
Lineup shared_lineup(const std::vector<DeviceProfile>& devices, const std::vector<double>& shares, int layer_count) {
  const double sum = sum_of_shares(devices, shares);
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
Lineup after_cpu(const DeviceProfile& cpu, int cpu_layers, Lineup lineup, bool only_experts = false) {
  lineup.offloads_experts = only_experts;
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

// Leaves out the devices whose share is 0.
Lineup tensor_lineup(const std::vector<DeviceProfile>& devices, const std::vector<double>& shares) {
  if (shares.empty()) return {.devices = devices, .splits_tensors = true};
  const double sum = sum_of_shares(devices, shares);
  Lineup lineup = {.splits_tensors = true};
  for (size_t index = 0; index < devices.size(); ++index) {
    if (shares[index] == 0) continue;
    lineup.devices.push_back(devices[index]);
    lineup.tensor_shares.push_back(shares[index] / sum);
  }
  return lineup;
}

}  // namespace

Lineup with_expert_caches(Lineup gpus, const DeviceProfile& cpu, int most_kept) {
  gpus.cached_experts = most_kept;
  gpus.pinnable_bytes = cpu.memory_bytes;
  return gpus;
}

std::vector<Lineup> possible_lineups(const std::vector<DeviceProfile>& devices, const EngineOptions& options,
                                     const ModelConfig& config) {
  const int layer_count = static_cast<int>(config.layers.size());
  const bool has_experts = config.experts.count > 0;
  const int expert_layers = has_experts ? std::clamp(options.cpu_expert_layers.value_or(0), 0, layer_count) : 0;
  const int cpu_layers = options.gpu_layers >= 0 ? std::max(layer_count - *options.gpu_layers, 0) : 0;
  const bool has_shares = !options.layer_shares.empty();
  const auto cpu = std::ranges::find_if_not(devices, is_gpu);
  std::vector<DeviceProfile> gpus;
  std::ranges::copy_if(devices, std::back_inserter(gpus), is_gpu);

  const bool shares_all = has_shares && !options.devices.empty() && options.layer_shares.size() == devices.size();
  const bool single_gpu = options.split_mode == SplitMode::none;
  // Cards that are only planned for stand for a machine, in which the planner has its usual choice.
  const bool is_named = !options.devices.empty() && std::ranges::all_of(devices, &DeviceProfile::present);

  const bool caches_experts = has_experts && !gpus.empty() && options.cached_experts > 0;
  if (caches_experts && (cpu_layers > 0 || expert_layers > 0 || options.split_mode == SplitMode::tensor))
    fail("--expert-cache runs whole layers on GPUs, so -ngl, -ncmoe and -sm tensor cannot go with it");

  if (options.split_mode == SplitMode::tensor) {
    const Lineup lineup = tensor_lineup(shares_all || gpus.empty() ? devices
                                        : has_shares || is_named   ? gpus
                                                                   : gpu_lineups(gpus, false).back().devices,
                                        options.layer_shares);
    if (lineup.devices.size() > 1) {
      if (cpu_layers > 0 || expert_layers > 0)
        fail("-sm tensor cuts every layer, so {} cannot go with it",
             cpu_layers > 0 ? "an -ngl below all layers" : "-ncmoe");
      return {lineup};
    }
  }
  if (shares_all && cpu_layers == 0 && expert_layers == 0 && !caches_experts) {
    return {shared_lineup(devices, options.layer_shares, layer_count)};
  }
  if (gpus.empty()) {
    if (std::ssize(devices) > layer_count)
      fail("{} devices are more than the model's {} layers", devices.size(), layer_count);
    if (expert_layers == 0 || devices.size() == 1) return {free_lineup(devices)};
    return {after_cpu(*cpu, expert_layers, free_lineup({devices.begin() + 1, devices.end()}), true)};
  }
  if (cpu_layers == layer_count) return {free_lineup({*cpu})};
  if (cpu_layers > 0 && expert_layers > 0)
    fail("-ngl {} and -ncmoe both put layers on the CPU: give one of them", *options.gpu_layers);

  std::vector<Lineup> lineups = has_shares
                                    ? std::vector{shared_lineup(gpus, options.layer_shares, layer_count - cpu_layers)}
                                : is_named && !single_gpu ? std::vector{free_lineup(gpus)}
                                                          : gpu_lineups(gpus, single_gpu);
  if (cpu_layers > 0 || expert_layers > 0) {
    for (Lineup& lineup : lineups) lineup = after_cpu(*cpu, cpu_layers + expert_layers, lineup, expert_layers > 0);
    return lineups;
  }
  if (cpu == devices.end()) return lineups;
  const Lineup widest = single_gpu ? lineups.front() : lineups.back();
  if (caches_experts) return {with_expert_caches(widest, *cpu, *options.cached_experts)};
  // Experts are most of a mixture's bytes, and the least read.
  if (has_experts && !options.cpu_expert_layers) lineups.push_back(after_cpu(*cpu, 0, widest, true));
  if (!options.gpu_layers && !has_shares) {
    lineups.push_back(after_cpu(*cpu, 0, widest));
    lineups.push_back(free_lineup({*cpu}));
  }
  return lineups;
}

}  // namespace pergola
