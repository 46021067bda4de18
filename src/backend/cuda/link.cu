#include <algorithm>
#include <chrono>
#include <numeric>

#include "backend/bandwidth.h"
#include "backend/cuda/link.cuh"

namespace pergola::cuda {
namespace {

constexpr int trial_threads = 256;
constexpr int trial_words = 64 * trial_threads;

struct TrialJob {
  const uint32_t* source;
  uint32_t* destination;
};

__global__ void trial_kernel(const __grid_constant__ TrialJob job) {
  await_inputs();
  const int index = blockIdx.x * trial_threads + threadIdx.x;
  job.destination[index] = job.source[index];
}

void copy_to(const Card& card, std::span<std::byte> destination, const void* source) {
  check(cudaMemcpyAsync(destination.data(), source, destination.size(), cudaMemcpyHostToDevice, card.select().stream),
        "testing its link");
}

bool reads_correctly(const BackendOptions& reader_options, const BackendOptions& owner_options) {
  constexpr size_t bytes = sizeof(uint32_t) * trial_words;
  Card owner(owner_options);
  owner.reserve(bytes);
  const std::span<std::byte> memory = owner.allocate(bytes);
  const Pinned<uint32_t> words = allocate_pinned<uint32_t>(2 * trial_words);
  uint32_t* read_words = words.get() + trial_words;
  std::iota(words.get(), read_words + trial_words, 1);
  copy_to(owner, memory, words.get());
  owner.wait();

  const Card reader(reader_options);
  launch(reader.select(), trial_kernel, {trial_words / trial_threads, trial_threads},
         TrialJob{reinterpret_cast<const uint32_t*>(memory.data()), read_words});
  reader.wait();
  return std::equal(words.get(), read_words, read_words);
}

}  // namespace

bool is_peer(int reader, int owner) {
  int answer = 0;
  return reader == owner || (cudaDeviceCanAccessPeer(&answer, reader, owner) == cudaSuccess && answer != 0);
}

bool open_peer_access(const BackendOptions& reader, const BackendOptions& owner) {
  if (!is_peer(reader.index, owner.index)) return false;
  if (reader.index != owner.index) {
    check(cudaSetDevice(reader.index), "being selected");
    const cudaError_t status = cudaDeviceEnablePeerAccess(owner.index, 0);
    cudaGetLastError();
    if (status != cudaSuccess && status != cudaErrorPeerAccessAlreadyEnabled) return false;
  }
  return reads_correctly(reader, owner);
}

double measure_link(const BackendOptions& options) {
  using Clock = std::chrono::steady_clock;
  constexpr size_t bytes = size_t{8} << 20;
  // An idle card slows its link down, and takes a moment to notice that there is work.
  constexpr std::chrono::milliseconds duration{10};
  Card card(options);
  card.reserve(bytes);
  const std::span<std::byte> memory = card.allocate(bytes);
  const Pinned<std::byte> source = allocate_pinned<std::byte>(bytes);
  card.wait();

  Clock::duration least = Clock::duration::max();
  for (const Clock::time_point end = Clock::now() + duration;;) {
    const Clock::time_point start = Clock::now();
    copy_to(card, memory, source.get());
    card.wait();
    const Clock::time_point now = Clock::now();
    least = std::min(least, now - start);
    if (now >= end) return bytes / std::chrono::duration<double>(least).count();
  }
}

}  // namespace pergola::cuda
