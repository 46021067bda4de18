#pragma once

#include "backend/cuda/delta/delta.cuh"
#include "backend/cuda/delta/records.h"

// The arithmetic on either side of the recurrence, which decoding and prefilling share. A warp holds one row of one
// head, of which lane i has columns 4i to 4i + 3.
namespace pergola::cuda::delta {

void decode(const Queue& queue, const DeltaCall& call);
void prefill(const Queue& queue, const DeltaCall& call);

__device__ __forceinline__ float4& lane_part(float* row) { return reinterpret_cast<float4*>(row)[lane_index()]; }
__device__ __forceinline__ float4 lane_part(const float* row) {
  return reinterpret_cast<const float4*>(row)[lane_index()];
}
__device__ __forceinline__ uint2& lane_part(uint16_t* row) { return reinterpret_cast<uint2*>(row)[lane_index()]; }

__device__ __forceinline__ HeadState& head_state(const DeltaLayer& layer, int slot, int head) {
  return reinterpret_cast<HeadState*>(layer.states.at(slot))[head];
}

// The group of its product that holds one stream of a value head.
__device__ __forceinline__ int stream_group(const DeltaConfig& config, int stream, int head) {
  if (stream == gate_stream) return head;
  return stream * config.key_head_count + (stream == value_stream ? head : config.key_head(head));
}

// A ProductReader of a whole group that keeps several rows' loads in flight. Construct it before await_inputs.
class RowReader {
 public:
  __device__ __forceinline__ RowReader(const ProductView& view, int group)
      : view_(view), column_(group * group_size + lane_index() * 4) {
    if (view.output_scales != nullptr) scales_ = __ldg(reinterpret_cast<const uint2*>(view.output_scales + column_));
  }

  // Asks for `batch` parts of each row at a time.
  template <int batch, int count>
  __device__ __forceinline__ void read(const int (&rows)[count], float4 (&values)[count],
                                       float (&row_scales)[count]) const {
    float2 squares[count];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      squares[i] = {square_sum(rows[i], lane_index()), square_sum(rows[i], lane_index() + 32)};
      row_scales[i] = view_.row_scales != nullptr ? view_.row_scales[rows[i]] : 1.0F;
    }
    gather<batch>(rows, values);
    if (view_.square_sums != nullptr) {
      const float share = __fdividef(1, static_cast<float>(view_.input_count));
#pragma unroll
      for (int i = 0; i < count; ++i) {
        row_scales[i] = rsqrtf(fmaf(warp_sum(squares[i].x + squares[i].y), share, view_.epsilon));
      }
    }
    if (view_.output_scales != nullptr) {
#pragma unroll
      for (int i = 0; i < count; ++i) values[i] = hadamard(values[i]) * unpack_halves(scales_);
    }
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] = values[i] * row_scales[i];
  }

  template <int count>
  __device__ __forceinline__ void read(const int (&rows)[count], float4 (&values)[count]) const {
    float row_scales[count];
    read<1>(rows, values, row_scales);
  }

 private:
  __device__ __forceinline__ float square_sum(int row, int group) const {
    static_assert(max_hidden_groups == 64);
    const bool present = view_.square_sums != nullptr && group * group_size < view_.input_count;
    return present ? view_.square_sums[row * max_hidden_groups + group] : 0;
  }

  template <int batch, int count>
  __device__ __forceinline__ void gather(const int (&rows)[count], float4 (&sums)[count]) const {
    if (view_.half_precision) {
      const __half* source = static_cast<const __half*>(view_.sums) + column_;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        sums[i] = unpack_halves(*reinterpret_cast<const uint2*>(source + rows[i] * view_.stride));
      }
      return;
    }
    const float* source = static_cast<const float*>(view_.sums) + column_;
#pragma unroll
    for (int i = 0; i < count; ++i) sums[i] = {};
#pragma unroll 1
    for (int first = 0; first < view_.part_count; first += batch) {
      float4 parts[batch][count];
#pragma unroll
      for (int j = 0; j < batch * count; ++j) {
        const int part = first + j / count;
        const int offset = part * view_.part_stride + rows[j % count] * view_.stride;
        parts[j / count][j % count] =
            part < view_.part_count ? *reinterpret_cast<const float4*>(source + offset) : float4{};
      }
#pragma unroll
      for (int j = 0; j < batch * count; ++j) sums[j % count] = sums[j % count] + parts[j / count][j % count];
    }
  }

  const ProductView& view_;
  int column_;
  uint2 scales_ = {};
};

// One part of one output of a product that is not rotated; 0 past the last part.
__device__ __forceinline__ float partial_sum(const ProductView& view, int part, int row, int column) {
  if (part >= view.part_count) return 0;
  const int offset = part * view.part_stride + row * view.stride + column;
  return view.half_precision ? __half2float(static_cast<const __half*>(view.sums)[offset])
                             : static_cast<const float*>(view.sums)[offset];
}

// A lane's four channels of the convolution, each with its four taps.
struct Taps {
  float4 channels[4];

  __device__ __forceinline__ static Taps load(const DeltaLayer& layer, int group) {
    const float4* source = reinterpret_cast<const float4*>(layer.convolution) + group * width + lane_index() * 4;
    return {{__ldg(source), __ldg(source + 1), __ldg(source + 2), __ldg(source + 3)}};
  }

  // `d` is the newest input.
  __device__ __forceinline__ float4 apply(float4 a, float4 b, float4 c, float4 d) const {
    return silu(float4{dot(channels[0], {a.x, b.x, c.x, d.x}), dot(channels[1], {a.y, b.y, c.y, d.y}),
                       dot(channels[2], {a.z, b.z, c.z, d.z}), dot(channels[3], {a.w, b.w, c.w, d.w})});
  }
};

__device__ __forceinline__ float4 unit_length(float4 a) { return a * rsqrtf(warp_sum(dot(a, a)) + 1e-6F); }

// The logarithm of a token's decay, from its biased output of in_proj_a.
__device__ __forceinline__ float log_decay(float rate, float time) {
  return rate * (fmaxf(time, 0) + log1pf(__expf(-fabsf(time))));
}

// From the readout S^T q of a query of unit length.
__device__ __forceinline__ float4 gated_output(float4 readout, float4 gate, float4 weight, float epsilon) {
  // The model's queries are shorter by sqrt(width), which matters only beside epsilon.
  const float scale = rsqrtf(fmaf(warp_sum(dot(readout, readout)), 1.0F / width, epsilon * width));
  return readout * weight * silu(gate) * scale;
}

}  // namespace pergola::cuda::delta
