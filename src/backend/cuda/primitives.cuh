#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

// Warp-level arithmetic, and names for the PTX that the kernels share.
namespace pergola::cuda {

inline constexpr unsigned whole_warp = 0xFFFFFFFFU;

__device__ __forceinline__ int lane_index() { return threadIdx.x & 31; }
__device__ __forceinline__ int warp_index() { return threadIdx.x >> 5; }
// The shuffle tells the compiler that all which follows from the index is the same in every lane.
__device__ __forceinline__ int uniform_warp_index() { return __shfl_sync(whole_warp, warp_index(), 0); }

__device__ __forceinline__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ __forceinline__ float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ __forceinline__ float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
__device__ __forceinline__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
__device__ __forceinline__ float magnitude(float4 a) {
  return fmaxf(fmaxf(fabsf(a.x), fabsf(a.y)), fmaxf(fabsf(a.z), fabsf(a.w)));
}

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1.0F, 1.0F + __expf(-x)); }
__device__ __forceinline__ float silu(float x) { return x * sigmoid(x); }
__device__ __forceinline__ float4 silu(float4 a) { return {silu(a.x), silu(a.y), silu(a.z), silu(a.w)}; }

__device__ __forceinline__ uint32_t as_word(__half2 pair) { return *reinterpret_cast<uint32_t*>(&pair); }
__device__ __forceinline__ __half2 as_halves(uint32_t word) { return *reinterpret_cast<__half2*>(&word); }
__device__ __forceinline__ uint32_t pack_halves(float low, float high) { return as_word(__floats2half2_rn(low, high)); }
__device__ __forceinline__ uint2 pack_halves(float4 a) { return {pack_halves(a.x, a.y), pack_halves(a.z, a.w)}; }
__device__ __forceinline__ float4 unpack_halves(uint2 words) {
  const float2 low = __half22float2(as_halves(words.x));
  const float2 high = __half22float2(as_halves(words.y));
  return {low.x, low.y, high.x, high.y};
}

// Bits that order as the numbers do.
__device__ __forceinline__ uint32_t to_ordered(float value) {
  const uint32_t bits = __float_as_uint(value);
  return bits ^ (static_cast<int32_t>(bits) >> 31 | 0x80000000U);
}
__device__ __forceinline__ float from_ordered(uint32_t bits) {
  return __uint_as_float(bits ^ (static_cast<int32_t>(~bits) >> 31 | 0x80000000U));
}

// Over aligned runs of `lanes` lanes; every lane gets the result.
template <int lanes = 32>
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(whole_warp, value, distance);
  return value;
}

// The greatest of the lanes' non-negative values, whose bits order as integers do.
__device__ __forceinline__ float warp_magnitude(float value) {
  return __uint_as_float(__reduce_max_sync(whole_warp, __float_as_uint(value)));
}

// The orthonormal Sylvester transform of each run of `width` (32 or 128) values, of which a lane holds four in a row.
template <int width = 128>
__device__ __forceinline__ float4 hadamard(float4 a) {
  static_assert(width == 32 || width == 128);
  a = {a.x + a.y, a.x - a.y, a.z + a.w, a.z - a.w};
  a = {a.x + a.z, a.y + a.w, a.x - a.z, a.y - a.w};
#pragma unroll
  for (int distance = 1; distance < width / 4; distance *= 2) {
    const float sign = (threadIdx.x & distance) != 0 ? -1.0F : 1.0F;
    a.x = fmaf(a.x, sign, __shfl_xor_sync(whole_warp, a.x, distance));
    a.y = fmaf(a.y, sign, __shfl_xor_sync(whole_warp, a.y, distance));
    a.z = fmaf(a.z, sign, __shfl_xor_sync(whole_warp, a.z, distance));
    a.w = fmaf(a.w, sign, __shfl_xor_sync(whole_warp, a.w, distance));
  }
  return a * (width == 128 ? 0.08838834764831845F : 0.17677669529663687F);
}

// __byte_perm without its masking of the selector: a selector nibble of 8 or more spreads that byte's sign.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Predicated stores. Unlike with a branch, the code that leads up to them always runs: see rehearse_and_run.
__device__ __forceinline__ void store_if(bool condition, void* place, uint32_t word) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(int{condition}), "l"(place),
               "r"(word));
}
__device__ __forceinline__ void store_if(bool condition, void* place, uint2 words) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(int{condition}),
               "l"(place), "r"(words.x), "r"(words.y));
}

// A barrier of the whole block, other than that of __syncthreads, which warps may reach in different branches.
__device__ __forceinline__ void arrive_at_barrier(int number) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(number), "r"(blockDim.x) : "memory");
}
__device__ __forceinline__ void wait_at_barrier(int number) {
  asm volatile("barrier.sync %0, %1;" ::"r"(number), "r"(blockDim.x) : "memory");
}

// Into the L2 cache. Any address is safe.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)) : "memory");
}

// 16 bytes from global to shared memory, past the L1 cache.
__device__ __forceinline__ void copy_async(uint32_t destination, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
}
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// Four 8 x 8 matrices of 16-bit values; lane i gives the address of row i % 8 of matrix i / 8.
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address));
}
__device__ __forceinline__ void load_matrices_transposed(uint32_t (&words)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address));
}

// sum + the dot product of four unsigned bytes and four signed ones.
__device__ __forceinline__ int dot_mixed_bytes(uint32_t a, uint32_t b, int sum) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

// sums (16 x 8) += a (16 x 16, half) times b (16 x 8, half).
__device__ __forceinline__ void mma_half(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// A lane's two entries of the Hadamard matrix of 8, times `value`: row g, columns 2t and 2t + 1.
__device__ __forceinline__ uint32_t hadamard_entries(float value) {
  const uint32_t row = lane_index() / 4;
  const uint32_t odd = __popc(row & 2 * (lane_index() & 3));
  return pack_halves(value, value) ^ (odd & 1) << 15 ^ (odd ^ row) << 31;
}

inline constexpr uint32_t sign_bits = 0x80008000;  // Of a pair of halves.

// `hadamard` of values in half precision, in a sixth of the instructions. A product transforms four bits of the index
// and transposes, and a second does the other three and transposes back.
__device__ __forceinline__ float4 hadamard_of_halves(uint2 words) {
  const uint32_t sixteenths = hadamard_entries(1.0F / 16);       // So that the sums in between cannot overflow.
  const uint32_t roots = hadamard_entries(1.4142135623730951F);  // Rounded by a ten-thousandth.
  float between[4] = {};
  float result[4] = {};
  mma_half(between, {sixteenths, sixteenths, sixteenths, sixteenths ^ sign_bits}, words.x, words.y);
  mma_half(result, {roots, 0, 0, roots}, pack_halves(between[0], between[1]), pack_halves(between[2], between[3]));
  return {result[0], result[1], result[2], result[3]};
}

// sums (16 x 8) += a (16 x 32, unsigned bytes) times b (32 x 8, signed bytes).
__device__ __forceinline__ void mma_mixed_bytes(int (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same with signed bytes on both sides.
__device__ __forceinline__ void mma_bytes(int (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// mma_bytes or mma_half, as suits the sums.
template <typename Sum>
__device__ __forceinline__ void add_product(Sum (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_integral_v<Sum>) {
    mma_bytes(sums, a, b0, b1);
  } else {
    mma_half(sums, a, b0, b1);
  }
}

}  // namespace pergola::cuda
