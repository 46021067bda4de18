#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

#include "backend/cuda/card.cuh"
#include "backend/cuda/entry.h"
#include "backend/cuda/link.cuh"
#include "core/error.h"
#include "core/numeric.h"

namespace pergola::cuda {
namespace {

constexpr size_t piece_bytes = size_t{16} << 20;

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), "reading its properties");
  return value;
}

void open_card(int index) {
  check(cudaSetDevice(index), "starting");
  // The driver sets a stack aside for every thread that the card can hold, and raises it for a kernel that needs more.
  check(cudaDeviceSetLimit(cudaLimitStackSize, 256), "starting");
}

// Its attributes tell for which architecture the code that this card runs was written.
__global__ void probe_kernel() {}

}  // namespace

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return Event(event);
}

Pinned<std::byte> try_to_pin(size_t bytes) {
  try {
    return allocate_pinned<std::byte>(bytes);
  } catch (const DeviceError&) {
    cudaGetLastError();
    return nullptr;
  }
}

std::vector<GpuInfo> list_gpus() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) return {};
  std::vector<GpuInfo> gpus;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, index), "reading its properties");
    if (properties.major < 8) continue;
    GpuInfo gpu = {.index = index, .name = properties.name};
    open_card(index);
    check(cudaMemGetInfo(&gpu.free_bytes, &gpu.total_bytes), "reading its free memory");
    gpu.context_bytes = (size_t{224} << 20) + properties.multiProcessorCount * (size_t{3} << 19);
    gpu.bytes_per_second = 2e3 * attribute(cudaDevAttrMemoryClockRate, index) * properties.memoryBusWidth / 8;
    for (int other = 0; other < count; ++other) {
      if (is_peer(index, other)) gpu.peers.push_back(other);
    }
    gpus.push_back(gpu);
  }
  return gpus;
}

Card::Card(const BackendOptions& options) : options_(options) {
  open_card(options.index);
  cudaFuncAttributes code;
  if (cudaFuncGetAttributes(&code, probe_kernel) != cudaSuccess) {
    fail("this build has no code for GPU {}; Pergola needs an Ampere card or newer, and a build made for it",
         options.index);
  }
  stream_ = make_stream();
  queue_.stream = stream_.get();
  queue_.multiprocessor_count = attribute(cudaDevAttrMultiProcessorCount, options.index);
  queue_.shared_bytes_limit = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, options.index);
  queue_.dependent_launch = options.dependent_launch && code.ptxVersion >= 90;
  queue_.bulk_copies = code.ptxVersion >= 90;
  queue_.warp_groups = code.ptxVersion == 90 && code.binaryVersion == 90;
}

const Queue& Card::select() const {
  check(cudaSetDevice(options_.index), "being selected");
  return queue_;
}

void Card::reserve(size_t bytes) {
  select();
  void* memory = nullptr;
  if (cudaMalloc(&memory, bytes) != cudaSuccess) {
    fail("GPU {} cannot give {} MiB; is another program using it?", options_.index, bytes >> 20);
  }
  memory_.reset(memory);
  reserved_ = bytes;
  check(cudaMemsetAsync(memory, 0, bytes, queue_.stream), "clearing its memory");
}

std::span<std::byte> Card::allocate(size_t bytes) {
  if (detour_) {
    const size_t taken = round_up(bytes, allocation_alignment);
    if (taken > detour_->size()) fail("GPU {} needs more borrowed memory than was planned", options_.index);
    return std::exchange(*detour_, detour_->subspan(taken)).first(bytes);
  }
  const size_t start = allocated_;
  const size_t end = start + round_up(bytes, allocation_alignment);
  if (end > reserved_) fail("GPU {} needs {} bytes, but only {} were planned", options_.index, end, reserved_);
  allocated_ = end;
  return {static_cast<std::byte*>(memory_.get()) + start, bytes};
}

void Card::rewind(size_t bytes) {
  check(cudaMemsetAsync(static_cast<std::byte*>(memory_.get()) + bytes, 0, allocated_ - bytes, select().stream),
        "clearing its memory");
  queue_.fenced = true;
  allocated_ = bytes;
}

void Card::check_own(const void* pointer) const {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(memory_.get());
  if (pointer != nullptr && offset >= reserved_) {
    throw DeviceError("GPU " + std::to_string(options_.index) + " was given another device's memory");
  }
}

template <typename Query>
void Card::poll(const Query& query) const {
  using namespace std::chrono_literals;
  select();
  const auto start = std::chrono::steady_clock::now();
  for (cudaError_t status = query(); status != cudaSuccess; status = query()) {
    if (status != cudaErrorNotReady) check(status, "running a step");
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    if (waited.count() > options_.deadline_seconds) {
      throw DeviceError("GPU " + std::to_string(options_.index) + " has stalled: a step missed its deadline");
    }
    // Waking costs about 60 microseconds, which only a long wait can afford.
    if (waited > 20ms) std::this_thread::sleep_for(20us);
  }
}

void Card::wait() const {
  poll([&] { return cudaStreamQuery(queue_.stream); });
}

void Card::wait(cudaEvent_t event) const {
  poll([&] { return cudaEventQuery(event); });
}

CudaMark::CudaMark(const Card& card) : card_(card) {
  card.select();
  event_ = make_event();
}

const Mark* CudaMark::set(cudaStream_t stream) {
  check(cudaEventRecord(event_.get(), stream), "recording an event");
  return this;
}

void CudaMark::hold_back(cudaStream_t stream) const {
  check(cudaStreamWaitEvent(stream, event_.get()), "waiting for another queue");
}

Staging::Staging(const Card& card, size_t bytes) : card_(card) {
  card.select();
  for (int i = 0; i < 2; ++i) {
    buffers_[i] = allocate_pinned<std::byte>(bytes);
    events_[i] = make_event();
  }
}

std::byte* Staging::next() {
  check(cudaEventRecord(events_[current_].get(), card_.select().stream), "recording an event");
  current_ ^= 1;
  card_.wait(events_[current_].get());
  return buffers_[current_].get();
}

HostCopier::HostCopier(const Card& card)
    : card_(card),
      staging_(card, piece_bytes),
      threads_(std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 2, 1, 6)) {}

// One thread cannot fault pages in as fast as the bus moves them.
void HostCopier::copy_on_host(std::byte* destination, const std::byte* source, size_t bytes) {
  constexpr size_t share = 1 << 20;
  threads_.for_each(divide_up(bytes, share), [&](size_t index, int) {
    std::memcpy(destination + index * share, source + index * share, std::min(share, bytes - index * share));
  });
}

void HostCopier::upload(std::byte* destination, std::span<const std::byte> source) {
  const Queue& queue = card_.select();
  while (!source.empty()) {
    if (free_.empty()) free_ = {staging_.next(), piece_bytes};
    const size_t bytes = std::min(source.size(), free_.size());
    copy_on_host(free_.data(), source.data(), bytes);
    check(cudaMemcpyAsync(destination, free_.data(), bytes, cudaMemcpyHostToDevice, queue.stream), "copying to it");
    destination += bytes;
    source = source.subspan(bytes);
    free_ = free_.subspan(bytes);
  }
  queue.fenced = true;
}

void HostCopier::download(std::span<std::byte> destination, const std::byte* source) {
  free_ = {};
  const size_t count = divide_up(destination.size(), piece_bytes);
  const auto size_of = [&](size_t piece) { return std::min(piece_bytes, destination.size() - piece * piece_bytes); };
  // A buffer comes back full two turns after it was handed to the card.
  for (size_t piece = 0; piece < count + 2; ++piece) {
    std::byte* buffer = staging_.next();
    if (piece >= 2) copy_on_host(destination.data() + (piece - 2) * piece_bytes, buffer, size_of(piece - 2));
    if (piece >= count) continue;
    check(cudaMemcpyAsync(buffer, source + piece * piece_bytes, size_of(piece), cudaMemcpyDeviceToHost,
                          card_.select().stream),
          "copying from it");
  }
}

}  // namespace pergola::cuda
