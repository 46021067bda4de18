#pragma once

// The instruction sets that kernels are compiled for: AVX-512 with VNNI, AVX2, and each architecture's baseline.
// Include this before any header of Highway's.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3_DL | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | HWY_EMU128))
