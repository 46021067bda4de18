#pragma once

#include <cstddef>

#include "backend/cpu/matrix/kernels.h"
#include "core/thread_pool.h"

namespace pergola::cpu {

// A multiple of the cache line, and the same for every instruction set.
size_t packed_bytes(const Matrix& matrix);

// Writes the matrix's panels to `memory`, which is packed_bytes long and aligned to a cache line.
PackedMatrix pack(const Matrix& matrix, std::byte* memory, ThreadPool& pool);

}  // namespace pergola::cpu
