#pragma once

#include "backend/cuda/primitives.cuh"

// Names for the PTX of Hopper's asynchronous copies, barriers and matrix instructions.
namespace pergola::cuda {

__device__ __forceinline__ void initialize_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

__device__ __forceinline__ void await_barrier(uint32_t barrier, uint32_t phase) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

// Arrives, and makes the barrier wait for this many bytes too.
__device__ __forceinline__ void expect_bytes(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives at the barrier that has this address in another block of the cluster, or in this one.
__device__ __forceinline__ void arrive_in_block(uint32_t barrier, int block) {
  asm volatile(
      "{ .reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(block)
      : "memory");
}

// Makes this thread's writes to shared memory visible to bulk copies and to the matrix instructions.
__device__ __forceinline__ void fence_shared_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void synchronize_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void copy_bulk(uint32_t destination, const void* source, int bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

inline constexpr uint64_t evict_first = 0x12F0000000000000;  // What createpolicy gives, without its register.

// copy_bulk for bytes that are read once, and should not push others out of the L2 cache.
__device__ __forceinline__ void copy_bulk_once(uint32_t destination, const void* source, int bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(destination),
      "l"(source), "r"(bytes), "r"(barrier), "l"(evict_first)
      : "memory");
}

// True in one lane. Unlike a comparison of lanes, this tells the compiler so.
__device__ __forceinline__ bool elect_lane() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// copy_bulk to both blocks of a cluster of two, with one read.
__device__ __forceinline__ void copy_bulk_to_pair(uint32_t destination, const void* source, int bytes,
                                                  uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
      "%4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier), "h"(static_cast<uint16_t>(3))
      : "memory");
}

// Describes swizzled rows of 128 bytes in shared memory.
__device__ __forceinline__ uint64_t describe_rows(uint32_t address) {
  return (address & 0x3FFFF) >> 4 | uint64_t{1} << 16 | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
}

__device__ __forceinline__ void fence_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending>
__device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

// Keeps the compiler from reading a sum before the wait that precedes this call.
__device__ __forceinline__ void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }
__device__ __forceinline__ void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// The operands that follow the sums are named as %a, %b and %keep through registers of a local scope, so that one list
// of numbers serves every width.
// clang-format off
#define PERGOLA_NUMBERS_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PERGOLA_NUMBERS_128 PERGOLA_NUMBERS_64 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define PERGOLA_SUMS_4(kind, i) kind(sums[i]), kind(sums[(i) + 1]), kind(sums[(i) + 2]), kind(sums[(i) + 3])
#define PERGOLA_SUMS_16(kind, i) \
  PERGOLA_SUMS_4(kind, i), PERGOLA_SUMS_4(kind, (i) + 4), PERGOLA_SUMS_4(kind, (i) + 8), PERGOLA_SUMS_4(kind, (i) + 12)
#define PERGOLA_SUMS_64(kind, i) \
  PERGOLA_SUMS_16(kind, i), PERGOLA_SUMS_16(kind, (i) + 16), PERGOLA_SUMS_16(kind, (i) + 32), PERGOLA_SUMS_16(kind, (i) + 48)
#define PERGOLA_SUMS_128(kind, i) PERGOLA_SUMS_64(kind, i), PERGOLA_SUMS_64(kind, (i) + 64)

// sums (64 x 2 * count) = a times b over 32 bytes of both sides' rows, added to the old sums if `keep` is not zero.
#define PERGOLA_PRODUCT(Sum, kind, count, instruction, a_number, b_number, keep_number, options)                   \
  __device__ __forceinline__ void multiply_rows(Sum (&sums)[count], uint64_t a, uint64_t b, int keep) {            \
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #keep_number ", 0;\n"                                    \
                 "wgmma.mma_async.sync.aligned." instruction " {" PERGOLA_NUMBERS_##count "}, %" #a_number         \
                 ", %" #b_number ", keep" options "; }"                                                            \
                 : PERGOLA_SUMS_##count(kind, 0) : "l"(a), "l"(b), "r"(keep));                                     \
  }
PERGOLA_PRODUCT(int, "+r", 64, "m64n128k32.s32.s8.s8", 64, 65, 66, "")
PERGOLA_PRODUCT(int, "+r", 128, "m64n256k32.s32.s8.s8", 128, 129, 130, "")
PERGOLA_PRODUCT(float, "+f", 64, "m64n128k16.f32.f16.f16", 64, 65, 66, ", 1, 1, 0, 0")
PERGOLA_PRODUCT(float, "+f", 128, "m64n256k16.f32.f16.f16", 128, 129, 130, ", 1, 1, 0, 0")

// The same with `a` in registers, and always added.
#define PERGOLA_REGISTER_PRODUCT(Sum, kind, instruction, options)                                                  \
  __device__ __forceinline__ void multiply_rows(Sum (&sums)[64], const uint32_t (&a)[4], uint64_t b) {             \
    asm volatile("wgmma.mma_async.sync.aligned." instruction " {" PERGOLA_NUMBERS_64 "}, {%64, %65, %66, %67}, "   \
                 "%68, 1" options ";"                                                                              \
                 : PERGOLA_SUMS_64(kind, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                 \
  }
PERGOLA_REGISTER_PRODUCT(int, "+r", "m64n128k32.s32.s8.s8", "")
PERGOLA_REGISTER_PRODUCT(float, "+f", "m64n128k16.f32.f16.f16", ", 1, 1, 0")
// clang-format on

}  // namespace pergola::cuda
