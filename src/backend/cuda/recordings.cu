#include <algorithm>

#include "backend/cuda/recordings.cuh"

namespace pergola::cuda {

// Graphs take device memory outside the plan, so their number is bounded.
constexpr size_t max_recordings = 96;

ProductView Recordings::replay(const Queue& queue, const Key& key, const std::function<ProductView()>& ops) {
  auto found = recordings_.find(key);
  if (found == recordings_.end()) {
    if (recordings_.size() == max_recordings) {
      recordings_.erase(
          std::ranges::min_element(recordings_, {}, [](const auto& entry) { return entry.second.last_use; }));
    }
    found = recordings_.emplace(key, record(queue, ops)).first;
  }
  found->second.last_use = ++clock_;
  check(cudaGraphLaunch(found->second.graph.get(), queue.stream), "launching a step");
  return found->second.logits;
}

Recordings::Recording Recordings::record(const Queue& queue, const std::function<ProductView()>& ops) {
  Recording recording;
  const auto end_capture = [&] {
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(queue.stream, &graph);
    return std::pair(status, Owned<cudaGraph_t, cudaGraphDestroy>(graph));
  };
  check(cudaStreamBeginCapture(queue.stream, cudaStreamCaptureModeRelaxed), "recording a step");
  try {
    recording.logits = ops();
  } catch (...) {
    end_capture();
    throw;
  }
  const auto [status, graph] = end_capture();
  check(status, "recording a step");
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph.get()), "recording a step");
  recording.graph.reset(executable);
  return recording;
}

}  // namespace pergola::cuda
