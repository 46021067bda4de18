#pragma once

#include <cuda_fp16.h>

#include "backend/cuda/primitives.cuh"
#include "backend/cuda/queue.cuh"
#include "convert/arithmetic.h"
#include "core/numeric.h"

// The kernels behind Arithmetic's calls of the same names. Their queue must not use dependent launch.
namespace pergola::convert::cuda {

using pergola::cuda::check;
using pergola::cuda::lane_index;
using pergola::cuda::launch;
using pergola::cuda::Queue;
using pergola::cuda::warp_index;
using pergola::cuda::whole_warp;

inline unsigned block_count(size_t size, size_t block_size) { return divide_up(size, block_size); }

// values.cu
void widen(const Queue& queue, TensorType type, const std::byte* source, View target);
void narrow(const Queue& queue, ConstView source, std::byte* target);
void combine(const Queue& queue, View target, float kept, const Terms& terms);
void add_row_sums(const Queue& queue, const Terms& terms, double* sums);
void exponentiate(const Queue& queue, View values);
void round(const Queue& queue, View values, float step);
void log_softmax(const Queue& queue, View values);
void mirror(const Queue& queue, View square);
void rotate(const Queue& queue, View values);

// products.cu
void multiply_add(const Queue& queue, float factor, ConstView left, ConstView right, View sum, Triangle wanted);

// token_products.cu, whose sides are packed first.
size_t packed_bytes(ConstView side);
void pack_tokens(const Queue& queue, ConstView side, std::byte* packed);
void add_token_products(const Queue& queue, const std::byte* left, const std::byte* right, size_t token_count, View sum,
                        Triangle wanted);

// triangles.cu
void factorize_leaf(const Queue& queue, View square);
void solve_leaf(const Queue& queue, ConstView triangle, View values);

// viterbi.cu. The search runs in any scratch memory from one tile's history on, and gains nothing from more than
// `useful_history_bytes`.
size_t tile_history_bytes(int half_bits);
size_t useful_history_bytes(const Queue& queue, int half_bits, size_t tile_count);
void encode(const Queue& queue, int half_bits, const __half* codebook, View band, std::byte* tiles,
            std::span<std::byte> scratch);

}  // namespace pergola::convert::cuda
