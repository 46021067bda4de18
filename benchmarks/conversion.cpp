// Times the converter: conversion_benchmark DEVICE for its arithmetic, on one thread if that is the CPU, and
// conversion_benchmark DEVICE SOURCE OUTPUT ROWS for the steps of a conversion to 4 bits with ROWS x 2,048 tokens.
#include <fmt/format.h>

#include <chrono>
#include <cmath>
#include <ctime>
#include <optional>
#include <random>
#include <utility>

#include "convert/algebra.h"
#include "convert/convert.h"
#include "convert/device.h"
#include "convert/quantizer.h"
#include "convert/vectors.h"

namespace {

using namespace pergola;
using namespace pergola::convert;

double wall_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// For the CPU it is processor time, which other programs on the machine disturb less than the clock's.
template <typename Work>
double seconds(const Device& device, const Work& work) {
  const auto now = [&] {
    device.arithmetic().wait();
    return device.backend().kind == DeviceKind::cpu ? static_cast<double>(std::clock()) / CLOCKS_PER_SEC
                                                    : wall_seconds();
  };
  // A GPU's first call loads kernels and takes memory.
  if (device.backend().kind != DeviceKind::cpu) work();
  const double start = now();
  work();
  return now() - start;
}

std::vector<float> gaussian(size_t count) {
  std::mt19937 generator(1);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

void time_arithmetic(const Device& device) {
  Arithmetic& arithmetic = device.arithmetic();
  const int outputs = device.backend().kind == DeviceKind::cpu ? 256 : 12288;
  const std::vector<float> weights = gaussian(outputs * size_t{256});
  const Matrix matrix{.outputs = outputs, .inputs = 256, .bytes = std::as_bytes(std::span(weights))};
  fmt::print("{}\nbits  ns/weight  error over the bound\n", device.name());
  for (const int rate : {3, 4, 5, 6, 7, 8, 10, 12, 14, 16}) {
    OwnedMatrix result;
    const double time = seconds(device, [&] { result = quantize(arithmetic, {matrix, rate}); });
    std::vector<float> errors = decode_matrix(result.matrix);
    add_scaled(-1, weights.data(), errors.size(), errors.data());
    fmt::print("{:4}  {:9.1f}  {:.3f}\n", rate / 2.0, 1e9 * time / static_cast<double>(errors.size()),
               std::ldexp(dot(errors, errors) / dot(weights, weights), rate));
  }
  const Grid inputs = to_device(arithmetic, gaussian(size_t{2048} * 4096), 2048);
  Grid sum = zeros(arithmetic, 4096, 4096);
  const auto speed = [&](const auto& work) { return 2e-9 * 2048 * 4096 * 4096 / seconds(device, work); };
  fmt::print("products: {:.0f} GFLOP/s\n",
             speed([&] { arithmetic.multiply_add(1, inputs.view().transposed(), inputs, sum, Triangle::both); }));
  fmt::print("sums over tokens: {:.0f} GFLOP/s\n",
             speed([&] { arithmetic.add_token_products(inputs, inputs, sum, Triangle::both); }));
}

void time_conversion(ConvertOptions options) {
  const ModelConfig config = open_checkpoint(options.source)->config();
  uint64_t layer_weights = 0;
  for (const Group& group : list_groups(config)) layer_weights += group.weight_count;
  options.fixed.mtp = options.fixed.vision = unquantized_rate;
  options.calibration_length = 2048;
  // Letters at random, which give a token for every four or fewer.
  std::string& text = options.calibration_text.emplace(size_t{5} * 2048 * options.calibration_rows, ' ');
  for (size_t index = 0; index < text.size(); ++index)
    text[index] = " abcdefghijklmnopqrstuvwxyz"[random_bits(1, index) % 27];

  enum Step : uint8_t {
    checking,
    tokenizing,
    measuring,
    measuring_head,
    embedding,
    quantizing,
    head,
    divergence,
    assembling
  };
  constexpr std::array names = {"starting, and checking the weights",
                                "tokenizing",
                                "measuring the layers",
                                "measuring at the head",
                                "embedding",
                                "quantizing the layers",
                                "quantizing the head",
                                "the final KL",
                                "assembling the output"};
  std::array<double, names.size()> times = {};
  double last_end = wall_seconds();
  const auto finish = [&](Step step) {
    const double start = std::exchange(last_end, wall_seconds());
    times[step] += last_end - start;
  };
  int next_block = 0;
  std::optional<uint64_t> last_done;
  options.notice = [&](const std::string&) { finish(checking); };
  options.progress = [&](std::string_view phase, uint64_t done, uint64_t total) {
    if (phase == "Measuring") {
      finish(next_block == 0 ? tokenizing : next_block <= block_count(config) ? measuring : measuring_head);
      ++next_block;
    } else {
      finish(!last_done ? embedding : done <= layer_weights ? quantizing : last_done < total ? head : divergence);
      last_done = done;
    }
  };
  const ConvertResult result = convert_model(options);
  finish(assembling);
  for (size_t step = 0; step < names.size(); ++step) fmt::print("{:6.1f} s  {}\n", times[step], names[step]);
  // The layers are charged with checking and copying the embedding and the head too.
  const double layer_seconds = times[checking] + times[measuring] + times[quantizing] + times[assembling];
  fmt::print("{:6.1f} s  for each of {} layers; {:.2f} bits, KL {:.5f} on {} held-out tokens\n",
             layer_seconds / static_cast<double>(config.layers.size()), config.layers.size(), result.bits,
             result.divergence, result.held_out_tokens);
}

}  // namespace

int main(int count, char** arguments) try {
  const std::vector<DeviceChoice> devices = parse_devices(count > 1 ? arguments[1] : "cpu");
  if (count == 5) {
    time_conversion({.source = arguments[2],
                     .output = arguments[3],
                     .calibration_rows = std::stoi(arguments[4]),
                     .devices = devices});
  } else {
    time_arithmetic(Device(devices, 1));
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
