#include <algorithm>
#include <vector>

#include "backend/cuda/watch.cuh"

namespace pergola::cuda {
namespace {

// In both kernels a warp takes one group of one row.
constexpr int group_warps = 4;

Grid grid_of(int row_count, int group_count) {
  return {dim3(row_count, divide_up(group_count, group_warps)), 32 * group_warps};
}

struct WidenJob {
  OperandView plain;
  float4* rows;
};

__global__ void widen_kernel(const __grid_constant__ WidenJob job) {
  await_inputs();
  const int group = blockIdx.y * group_warps + warp_index();
  if (group >= job.plain.group_count) return;
  const size_t index = (size_t{blockIdx.x} * job.plain.group_count + group) * 32 + lane_index();
  job.rows[index] = unpack_halves(reinterpret_cast<const uint2*>(job.plain.values)[index]);
}

struct Visit {
  int expert, place;
};

struct ActivationJob {
  ProductView gate, up;
  const Visit* visits;  // By row of the result, for routed experts.
  float4* rows;
};

__global__ void activation_kernel(const __grid_constant__ ActivationJob job) {
  await_inputs();
  const int group = blockIdx.y * group_warps + uniform_warp_index();
  if (group * group_size >= job.gate.stride) return;
  const Visit visit = job.visits != nullptr ? job.visits[blockIdx.x] : Visit{0, static_cast<int>(blockIdx.x)};
  ProductPair<wide_batch> pair(job.gate, job.up, group, visit.expert * job.gate.stride);
  pair.fetch(visit.place);
  job.rows[size_t{blockIdx.x} * job.gate.stride / 4 + group * 32 + lane_index()] = pair.activated();
}

void activate(const Card& card, const ProductView& gate, const ProductView& up, const Visit* visits, int row_count,
              float* rows) {
  launch(card.select(), activation_kernel, grid_of(row_count, gate.stride / group_size),
         ActivationJob{gate, up, visits, reinterpret_cast<float4*>(rows)});
}

}  // namespace

void Watch::show_mixed(const OperandView& plain, int row_count) {
  if (!watcher_) return;
  const size_t stride = plain.group_count * size_t{group_size};
  float* rows = take(row_count * stride);
  launch(card_.select(), widen_kernel, grid_of(row_count, plain.group_count),
         WidenJob{plain, reinterpret_cast<float4*>(rows)});
  show(0, rows, stride, row_count);
}

void Watch::show_activated(const ProductView& gate, const ProductView& up, int row_count) {
  if (!watcher_) return;
  float* rows = take(static_cast<size_t>(row_count) * gate.stride);
  activate(card_, gate, up, nullptr, row_count, rows);
  show(0, rows, gate.stride, row_count);
}

// The places within an expert's batches are left to chance, so the rows are put back in their order.
void Watch::show_experts(const Mixture& gates, const Mixture& ups, int expert_count, int row_count) {
  if (!watcher_) return;
  const int count = row_count * gates.chosen;
  const auto read = [&](const int32_t* table) {
    std::vector<int32_t> values(count);
    copier_.download(std::as_writable_bytes(std::span(values)), reinterpret_cast<const std::byte*>(table));
    return values;
  };
  std::vector<Visit> visits(count);
  std::ranges::transform(read(gates.experts), read(gates.places), visits.begin(),
                         [](int expert, int place) { return Visit{expert, place}; });
  std::ranges::stable_sort(visits, {}, &Visit::expert);

  const size_t stride = gates.routed.stride;
  const size_t shared_floats = static_cast<size_t>(row_count) * gates.shared.stride;
  float* routed = take(count * stride + shared_floats + count * sizeof(Visit) / sizeof(float));
  float* shared = routed + count * stride;
  auto* table = reinterpret_cast<std::byte*>(shared + shared_floats);
  copier_.upload(table, std::as_bytes(std::span(visits)));
  activate(card_, gates.routed, ups.routed, reinterpret_cast<const Visit*>(table), count, routed);
  activate(card_, gates.shared, ups.shared, nullptr, row_count, shared);
  show(expert_count, shared, gates.shared.stride, row_count);
  for (int first = 0, end = 0; first < count; first = end) {
    while (end < count && visits[end].expert == visits[first].expert) ++end;
    watcher_(visits[first].expert, routed + first * stride, stride, end - first);
  }
}

float* Watch::take(size_t float_count) {
  if (float_count > float_count_) {
    memory_.reset();
    void* memory = nullptr;
    check(cudaMalloc(&memory, float_count * sizeof(float)), "taking memory for activations");
    memory_.reset(memory);
    float_count_ = float_count;
  }
  return static_cast<float*>(memory_.get());
}

void Watch::show(int expert, const float* rows, size_t stride, int row_count) const {
  card_.wait();
  watcher_(expert, rows, stride, row_count);
}

}  // namespace pergola::cuda
