#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "backend/cuda/product.cuh"
#include "backend/cuda/queue.cuh"

// For timing a kernel by itself, as it runs between two matrix kernels.
namespace pergola::cuda::timing {

inline Queue open_queue(bool dependent_launch) {
  cudaDeviceProp card;
  check(cudaGetDeviceProperties(&card, 0), "describing itself");
  Queue queue = {.multiprocessor_count = card.multiProcessorCount,
                 .shared_bytes_limit = static_cast<int>(card.sharedMemPerBlockOptin),
                 .dependent_launch = dependent_launch && card.major >= 9};
  check(cudaStreamCreate(&queue.stream), "creating a stream");
  return queue;
}

// Device memory that lasts as long as this does.
class Arena {
 public:
  template <typename Value = std::byte>
  Value* zeros(size_t count) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, count * sizeof(Value)), "allocating");
    blocks_.emplace_back(memory, cudaFree);
    check(cudaMemset(memory, 0, count * sizeof(Value)), "clearing memory");
    return static_cast<Value*>(memory);
  }

  template <typename Value>
  Value* upload(const std::vector<Value>& values) {
    Value* memory = zeros<Value>(values.size());
    check(cudaMemcpy(memory, values.data(), values.size() * sizeof(Value), cudaMemcpyHostToDevice), "uploading");
    return memory;
  }

  // Normally distributed, repeating after about a million.
  template <typename Value = float>
  Value* random(size_t count, float deviation = 1, float mean = 0) {
    std::normal_distribution<float> normal(mean, deviation);
    std::vector<Value> values(std::min<size_t>(count, 1'000'003));
    std::ranges::generate(values, [&] { return static_cast<Value>(normal(generator_)); });
    Value* memory = zeros<Value>(count);
    for (size_t first = 0; first < count; first += values.size()) {
      const size_t bytes = std::min(values.size(), count - first) * sizeof(Value);
      check(cudaMemcpy(memory + first, values.data(), bytes, cudaMemcpyHostToDevice), "uploading");
    }
    return memory;
  }

 private:
  std::vector<std::unique_ptr<void, cudaError_t (*)(void*)>> blocks_;
  std::mt19937 generator_;
};

// Holds a matrix kernel's share of every multiprocessor for a while, without touching memory.
static __global__ void stand_in_kernel(long long cycles) {
  release_dependents();
  await_inputs();
  if (cycles < 0) {
    // Never runs: it is here to take the registers.
    extern __shared__ volatile int cells[];
    int held[84];
#pragma unroll
    for (int i = 0; i < 84; ++i) held[i] = cells[i + threadIdx.x];
#pragma unroll
    for (int i = 0; i < 84; ++i) cells[i + threadIdx.x] = held[83 - i];
  }
  for (const long long start = clock64(); clock64() - start < cycles;) __nanosleep(20);
}

inline void launch_stand_in(const Queue& queue) {
  launch(queue, stand_in_kernel, {dim3(queue.multiprocessor_count), 256, queue.shared_bytes_limit / 2 - 4096},
         16'000LL);
}

// The median time of a graph of `count` calls, in microseconds for each.
inline float time_graph(const Queue& queue, int count, const std::function<void(int)>& call) {
  call(0);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamBeginCapture(queue.stream, cudaStreamCaptureModeGlobal), "recording");
  for (int i = 0; i < count; ++i) call(i);
  check(cudaStreamEndCapture(queue.stream, &graph), "recording");
  check(cudaGraphInstantiate(&replay, graph), "recording");
  cudaEvent_t events[2];
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event), "creating an event");
  std::vector<float> milliseconds(7);
  for (float& time : milliseconds) {
    check(cudaEventRecord(events[0], queue.stream), "timing");
    check(cudaGraphLaunch(replay, queue.stream), "replaying");
    check(cudaEventRecord(events[1], queue.stream), "timing");
    check(cudaEventSynchronize(events[1]), "timing");
    check(cudaEventElapsedTime(&time, events[0], events[1]), "timing");
  }
  for (const cudaEvent_t event : events) cudaEventDestroy(event);
  cudaGraphExecDestroy(replay);
  cudaGraphDestroy(graph);
  std::ranges::sort(milliseconds);
  return milliseconds[milliseconds.size() / 2] * 1000 / static_cast<float>(count);
}

// What `call` adds to a chain of stand-ins for matrix kernels.
inline float time_between_stand_ins(const Queue& queue, int count, const std::function<void(int)>& call) {
  const float alone = time_graph(queue, count, [&](int) { launch_stand_in(queue); });
  return time_graph(queue, count,
                    [&](int i) {
                      launch_stand_in(queue);
                      call(i);
                    }) -
         alone;
}

}  // namespace pergola::cuda::timing
