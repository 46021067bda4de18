#pragma once

#include <algorithm>

#include "backend/cuda/matrix/wide.cuh"
#include "backend/cuda/rows.cuh"

// The kernel that makes wide operands of any RowSource. A row has one scale, so a block takes whole rows: two of them,
// which share the loads of EXL3's scales. Groups wait in shared memory, in half precision, until the scale is known.
namespace pergola::cuda {

// A sorted row's entry: its row of the step and its expert, or `padding`.
struct RowOwner {
  static constexpr int32_t padding = -1;
  static constexpr int expert_limit = 512;
  int32_t code;

  __device__ int row() const { return code / expert_limit; }
  __device__ int expert() const { return code % expert_limit; }
};

template <typename Source>
struct WideRowsJob {
  Source source;
  Operands operands;
  const RowOwner* owners;  // Null unless the rows are sorted by expert.
  int row_count, group_count;
};

// A group that waits: halves, and the power of two that they were divided by.
struct alignas(8) StagedGroup {
  uint2 words[32];
  float unit;
};

constexpr bool is_rotated(const OperandView& view) {
  return view.input_scales != nullptr || view.form == OperandForm::bytes;
}

// The power of two at or below a magnitude, within a range that leaves it an inverse.
__device__ __forceinline__ float power_below(float magnitude) {
  return __uint_as_float(min(max(__float_as_uint(magnitude) & 0x7F800000, 0x10000000U), 0x7E000000U));
}

// Returns the largest magnitude among the lane's values.
__device__ __forceinline__ float stage_group(float4 values, bool rotates, StagedGroup& staged) {
  const float unit = power_below(warp_magnitude(magnitude(values)));
  values = values * __uint_as_float(0x7F000000 - __float_as_uint(unit));
  if (rotates) values = hadamard_of_halves(pack_halves(values));
  staged.words[lane_index()] = pack_halves(values);
  staged.unit = unit;
  return magnitude(values) * unit;
}

// Stores a warp's groups of one row, divided by `scale`.
template <int size>
__device__ __forceinline__ void store_staged(const OperandView& view, int row, const StagedGroup* staged, int warp,
                                             float scale) {
  const auto place = [&](int input) {
    const unsigned byte = view.by_words ? interleaved_word(input * size, size) : interleaved_byte(input * size, size);
    return view.values + swizzled_offset(row, warp, byte, size, view.row_capacity);
  };
  std::byte* first = place(4 * lane_index());
  const int to_second = static_cast<int>(place(4 * lane_index() + 2) - first);
  const int warp_count = blockDim.x / 32;
  const size_t step = static_cast<size_t>(warp_count) * view.row_capacity * size * line_bytes;
  const float inverse = __fdividef(1, scale);
#pragma unroll 2
  for (int group = warp; group < view.group_count; group += warp_count, first += step) {
    const uint2 words = staged[group].words[lane_index()];
    const __half2 factor = __float2half2_rn(staged[group].unit * inverse);
    // Adding 1536 leaves the rounded integer in the low byte.
    const auto scaled = [&](uint32_t word) {
      return as_word(__hfma2(as_halves(word), factor, __float2half2_rn(size == 1 ? 1536 : 0)));
    };
    if constexpr (size == 1) {
      *reinterpret_cast<uint32_t*>(first) = __byte_perm(scaled(words.x), scaled(words.y), 0x6420);
    } else {
      *reinterpret_cast<uint32_t*>(first) = scaled(words.x);
      *reinterpret_cast<uint32_t*>(first + to_second) = scaled(words.y);
    }
  }
}

template <typename Source>
__global__ void __launch_bounds__(1024) wide_rows_kernel(const __grid_constant__ WideRowsJob<Source> job) {
  extern __shared__ StagedGroup staged_groups[];  // [operand][row][group]
  __shared__ unsigned row_peaks[2 * max_siblings];
  release_dependents();
  if (threadIdx.x < 2 * max_siblings) row_peaks[threadIdx.x] = 0;
  __syncthreads();
  await_inputs();
  const Operands& operands = job.operands;
  // Backwards, since the last rows of a product are still in the L2 cache, and the next one starts with the first.
  const int row = 2 * (gridDim.x - 1 - blockIdx.x);
  bool both = row + 1 < job.row_count;
  int expert = 0;
  if (job.owners != nullptr) {
    if (job.owners[row].code == RowOwner::padding) return;
    both = job.owners[row + 1].code != RowOwner::padding;
    expert = job.owners[row].expert();
  }
  const int warp = uniform_warp_index();
  const auto sign = [](int i) { return negated_before_rotation(4 * lane_index() + i) ? -1.0F : 1.0F; };
  const uint2 signs = pack_halves({sign(0), sign(1), sign(2), sign(3)});
  float peaks[2 * max_siblings] = {};
#pragma unroll 1
  for (int group = warp; group < job.group_count; group += blockDim.x / 32) {
    typename Source::template Reader<true> first(job.source, group, expert);
    auto second = first;
    first.fetch(row);
    second.fetch(row + both);
    const auto factors_of = [&](const OperandView& view) {
      const auto* scales = reinterpret_cast<const uint2*>(view.input_scales);
      return scales != nullptr ? __ldg(scales + (expert * job.group_count + group) * 32 + lane_index()) : signs;
    };
    uint2 next = factors_of(operands.views[0]);
    const float4 values[2] = {first.finish(row, true), second.finish(row + both, both)};
#pragma unroll
    for (int index = 0; index < Source::most_operands; ++index) {
      if (index == operands.count) break;
      const float4 factors = unpack_halves(next);
      if (index + 1 < Source::most_operands) next = factors_of(operands.views[index + 1]);
      const auto stage = [&](int i, float4 four, bool rotates) {
        const int line = 2 * index + i;
        peaks[line] = fmaxf(peaks[line], stage_group(four, rotates, staged_groups[line * job.group_count + group]));
      };
      if (is_rotated(operands.views[index])) {
        stage(0, values[0] * factors, true), stage(1, values[1] * factors, true);
      } else {
        stage(0, values[0], false), stage(1, values[1], false);
      }
    }
  }
#pragma unroll
  for (int line = 0; line < 2 * Source::most_operands; ++line) {
    if (line == 2 * operands.count) break;
    const float peak = warp_magnitude(peaks[line]);
    if (lane_index() == 0) atomicMax(&row_peaks[line], __float_as_uint(peak));
  }
  __syncthreads();
#pragma unroll 1
  for (int line = 0; line < 2 * operands.count; line += 2 - both) {
    const OperandView& view = operands.views[line / 2];
    const int own_row = row + line % 2;
    const bool bytes = view.form == OperandForm::bytes;
    float scale = fmaxf(__uint_as_float(row_peaks[line]), 1e-28F) * (bytes ? 1.0F / 127 : 1.0F / 8);
    // Halves are not rounded a second time.
    if (!bytes) scale = power_below(scale);
    const StagedGroup* staged = staged_groups + line * job.group_count;
    bytes ? store_staged<1>(view, own_row, staged, warp, scale) : store_staged<2>(view, own_row, staged, warp, scale);
    if (warp == 0) {
      operands.row_scales[line / 2 * view.row_capacity + own_row] =
          scale * sum_headroom(view) * job.source.row_factor(own_row);
    }
  }
}

template <typename Source>
void prepare_wide(const Queue& queue, int row_count, int group_count, const Source& source, const Operands& operands,
                  const RowOwner* owners = nullptr) {
  const int block_count = divide_up(row_count, 2);
  const int shared_bytes = 2 * operands.count * group_count * static_cast<int>(sizeof(StagedGroup));
  // A multiprocessor has registers for 32 warps, which its blocks share.
  const int neighbours = std::min(
      {divide_up(block_count, queue.multiprocessor_count), queue.shared_bytes_limit / (shared_bytes + 1024), 8});
  const int rounds = divide_up(group_count, 32 / std::max(neighbours, 1));
  launch(queue, wide_rows_kernel<Source>, {block_count, 32 * divide_up(group_count, rounds), shared_bytes},
         {source, operands, owners, row_count, group_count});
}

}  // namespace pergola::cuda
