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

__device__ __forceinline__ uint4& lane_part(uint32_t* row) { return reinterpret_cast<uint4*>(row)[lane_index()]; }

__device__ __forceinline__ HeadState& head_state(const DeltaLayer& layer, int slot, int head) {
  return reinterpret_cast<HeadState*>(layer.states.at(slot))[head];
}

// The group of its product that holds one stream of a value head.
__device__ __forceinline__ int stream_group(const DeltaConfig& config, int stream, int head) {
  if (stream == gate_stream) return head;
  return stream * config.key_head_count + (stream == value_stream ? head : config.key_head(head));
}

// Two neighbouring tiles of sums as an mma's first operand.
__device__ __forceinline__ void to_operand(uint32_t (&words)[4], const float (&left)[4], const float (&right)[4]) {
  words[0] = pack_halves(left[0], left[1]);
  words[1] = pack_halves(left[2], left[3]);
  words[2] = pack_halves(right[0], right[1]);
  words[3] = pack_halves(right[2], right[3]);
}

// One warp's 16 value columns of a state, transposed, as the tensor cores' fp32 sums: a tile for every 8 keys. Rounded,
// they are also operands, so the state never passes through memory or between warps.
struct StateStrip {
  static constexpr int columns = 16;
  float tiles[width / 8][4];

  __device__ __forceinline__ static float4* home(HeadState& state, int strip) {
    return reinterpret_cast<float4*>(state.matrix + strip * columns * width) + lane_index();
  }

  __device__ __forceinline__ void load(const float4* home) {
#pragma unroll
    for (int i = 0; i < width / 8; ++i) {
      const float4 tile = home[i * 32];
      tiles[i][0] = tile.x, tiles[i][1] = tile.y, tiles[i][2] = tile.z, tiles[i][3] = tile.w;
    }
  }

  __device__ __forceinline__ void store(float4* home) const {
#pragma unroll
    for (int i = 0; i < width / 8; ++i) home[i * 32] = {tiles[i][0], tiles[i][1], tiles[i][2], tiles[i][3]};
  }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (int i = 0; i < width / 2; ++i) tiles[i / 4][i % 4] *= factor;
  }

  // Keys 16 * step and on.
  __device__ __forceinline__ void round(int step, uint32_t (&words)[4]) const {
    to_operand(words, tiles[2 * step], tiles[2 * step + 1]);
  }
};

// `dot` with its roundings fixed, so that every inlined copy gives the same bits.
__device__ __forceinline__ float fixed_dot(float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, a.x * b.x)));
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
    return silu(float4{fixed_dot(channels[0], {a.x, b.x, c.x, d.x}), fixed_dot(channels[1], {a.y, b.y, c.y, d.y}),
                       fixed_dot(channels[2], {a.z, b.z, c.z, d.z}), fixed_dot(channels[3], {a.w, b.w, c.w, d.w})});
  }
};

__device__ __forceinline__ float inverse_length(float4 a) { return rsqrtf(warp_sum(fixed_dot(a, a)) + 1e-6F); }

// The logarithm of a token's decay, from its biased output of in_proj_a.
__device__ __forceinline__ float log_decay(float rate, float time) {
  return rate * (fmaxf(time, 0) + log1pf(__expf(-fabsf(time))));
}

// From the readout S^T q of a query of unit length.
__device__ __forceinline__ float4 gated_output(float4 readout, float4 gate, float4 weight, float epsilon) {
  // The model's queries are shorter by sqrt(width), which matters only beside epsilon.
  const float scale = rsqrtf(fmaf(warp_sum(fixed_dot(readout, readout)), 1.0F / width, epsilon * width));
  return readout * weight * silu(gate) * scale;
}

}  // namespace pergola::cuda::delta
