// Sums over tokens on the tensor cores. BF16 has the range of fp32, so no input needs a scale. Each call's sums start
// from zero and join the totals in fp32, because a long chain of MMAs truncates.
#include <cuda_bf16.h>

#include "convert/cuda/kernels.cuh"

namespace pergola::convert::cuda {
namespace {

using namespace pergola::cuda;

// A side is packed as [strip of 128 columns][token][piece of 8 columns], with the pieces swizzled by the token.
constexpr int strip_columns = 128;
constexpr int token_bytes = strip_columns * sizeof(__nv_bfloat16);
constexpr int stage_tokens = 64;
constexpr int side_bytes = stage_tokens * token_bytes;
constexpr int stage_count = 3;
constexpr int thread_count = 128;
// Blocks go through the sum in bands of so many tiles, whose strips stay in the L2 cache.
constexpr int band_tiles = 16;

__device__ __forceinline__ int packed_offset(int token, int piece) {
  return token * token_bytes + 16 * (piece ^ (token & 7));
}

struct PackJob {
  ConstView side;
  std::byte* packed;
};

constexpr int pack_tokens_per_block = 16;

__global__ void pack_kernel(const __grid_constant__ PackJob job) {
  const int token = blockIdx.y * pack_tokens_per_block + threadIdx.x / 16;
  const int piece = threadIdx.x % 16;
  __align__(16) __nv_bfloat162 pairs[4] = {};
  if (token < job.side.rows) {
    const auto* values = reinterpret_cast<const float4*>(&job.side.at(token, blockIdx.x * strip_columns + 8 * piece));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 four = values[half];
      pairs[2 * half] = __floats2bfloat162_rn(four.x, four.y);
      pairs[2 * half + 1] = __floats2bfloat162_rn(four.z, four.w);
    }
  }
  std::byte* strip = job.packed + size_t{blockIdx.x} * gridDim.y * pack_tokens_per_block * token_bytes;
  *reinterpret_cast<uint4*>(strip + packed_offset(token, piece)) = *reinterpret_cast<uint4*>(pairs);
}

__device__ __forceinline__ void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

struct TokenJob {
  const std::byte* sides[2];
  View sum;
  int batch_count;  // Of stage_tokens each.
  Triangle wanted;
};

// Each of four warps has 64 x 64 sums.
__global__ void __launch_bounds__(thread_count) token_products_kernel(const __grid_constant__ TokenJob job) {
  extern __shared__ __align__(128) std::byte stages[];
  const size_t strips[] = {blockIdx.z * band_tiles + blockIdx.x, blockIdx.y};
  if (strips[0] * strip_columns >= job.sum.rows || (job.wanted == Triangle::upper && strips[1] < strips[0])) return;
  const auto stage_of = [&](int batch, int side) {
    return shared_address(stages) + (batch % stage_count * 2 + side) * side_bytes;
  };
  const auto fetch = [&](int batch) {
#pragma unroll
    for (int side = 0; side < 2 && batch < job.batch_count; ++side) {
      const std::byte* source = job.sides[side] + (strips[side] * job.batch_count + batch) * side_bytes;
#pragma unroll
      for (int byte = 0; byte < side_bytes; byte += 16 * thread_count) {
        copy_async(stage_of(batch, side) + byte + 16 * threadIdx.x, source + byte + 16 * threadIdx.x);
      }
    }
    commit_copies();
  };
  for (int batch = 0; batch < stage_count - 1; ++batch) fetch(batch);

  const int lane = lane_index();
  const int row_piece = warp_index() / 2 * 8;
  const int column_piece = warp_index() % 2 * 8;
  float sums[4][8][4] = {};
  for (int batch = 0; batch < job.batch_count; ++batch) {
    await_copies<stage_count - 2>();
    __syncthreads();
    fetch(batch + stage_count - 1);
#pragma unroll
    for (int token = 0; token < stage_tokens; token += 16) {
      uint32_t rows[4][4];
      uint32_t columns[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int left = packed_offset(lane / 16 * 8 + lane % 8, row_piece + 2 * i + lane / 8 % 2);
        const int right = packed_offset(lane % 16, column_piece + 2 * i + lane / 16);
        load_matrices_transposed(rows[i], stage_of(batch, 0) + token * token_bytes + left);
        load_matrices_transposed(columns[i], stage_of(batch, 1) + token * token_bytes + right);
      }
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const uint32_t* pair = columns[i % 8 / 2] + i % 2 * 2;
        mma_bf16(sums[i / 8][i % 8], rows[i / 8], pair[0], pair[1]);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const size_t row = strips[0] * strip_columns + 8 * row_piece + 16 * i + lane / 4;
    const size_t column = strips[1] * strip_columns + 8 * column_piece + lane % 4 * 2;
    const auto place = [&](int j) {
      return reinterpret_cast<float2*>(&job.sum.at(row + j / 8 * 8, column)) + j % 8 * 4;
    };
    float2 old[16];
#pragma unroll
    for (int j = 0; j < 16; ++j) old[j] = *place(j);
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      *place(j) = {old[j].x + sums[i][j % 8][j / 8 * 2], old[j].y + sums[i][j % 8][j / 8 * 2 + 1]};
    }
  }
}

}  // namespace

size_t packed_bytes(ConstView side) {
  return round_up<size_t>(side.rows, stage_tokens) * side.columns * sizeof(__nv_bfloat16);
}

void pack_tokens(const Queue& queue, ConstView side, std::byte* packed) {
  const dim3 blocks(block_count(side.columns, strip_columns),
                    block_count(round_up<size_t>(side.rows, stage_tokens), pack_tokens_per_block));
  launch(queue, pack_kernel, {blocks, 16 * pack_tokens_per_block}, PackJob{side, packed});
}

void add_token_products(const Queue& queue, const std::byte* left, const std::byte* right, size_t token_count, View sum,
                        Triangle wanted) {
  const unsigned row_tiles = block_count(sum.rows, strip_columns);
  const dim3 blocks(std::min<unsigned>(row_tiles, band_tiles), block_count(sum.columns, strip_columns),
                    block_count(row_tiles, band_tiles));
  launch(queue, token_products_kernel, {blocks, thread_count, stage_count * 2 * side_bytes},
         TokenJob{{left, right}, sum, static_cast<int>(block_count(token_count, stage_tokens)), wanted});
}

}  // namespace pergola::convert::cuda
