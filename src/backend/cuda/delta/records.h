#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cuda/row_layout.h"
#include "backend/layout.h"

// What the DeltaNet kernels keep in device memory. Half-precision values are held as their bits.
namespace pergola::cuda::delta {

inline constexpr int width = delta_head_size;
inline constexpr int history_rows = convolution_taps - 1;
static_assert(width == group_size, "a warp holds one head");

// The three inputs of a head that pass through the convolution, then the gate.
enum Stream : uint8_t { query_stream, key_stream, value_stream, gate_stream };
inline constexpr int convolved_streams = gate_stream;

struct alignas(16) HeadState {
  float matrix[width * width];  // In StateStrip's order.
  float history[history_rows][convolved_streams][width];
};
static_assert(sizeof(HeadState) == delta_state_bytes);

// Committing a row is S = decay * S + key * correction^T, and a shift of `inputs` into the history.
struct alignas(16) LoggedRow {
  uint16_t key[width];
  uint32_t correction[width];  // Each the sum of two halves.
  uint16_t inputs[convolved_streams][width];
  float decay;
};
static_assert(sizeof(LoggedRow) * max_tree_rows <= delta_log_bytes);

// A prefill goes in chunks. At 32 rows rather than the usual 64, one warp inverts a chunk's triangle in its registers,
// and three chunks fit in a GeForce card's shared memory.
inline constexpr int chunk_rows = 32;
inline constexpr int chunk_line_bytes = chunk_rows * line_bytes;

// A chunk's matrices have a row of halves for each token. They are stored as [line][row][128 bytes], with the 16-byte
// pieces of a line swizzled by the row, so that a plain copy into shared memory suits ldmatrix.
constexpr unsigned chunk_offset(unsigned row, unsigned byte) {
  return byte / line_bytes * chunk_line_bytes + row * line_bytes + (byte % line_bytes ^ row % 8 * 16);
}

struct KeyChunk {
  std::byte keys[2 * chunk_line_bytes];
  std::byte queries[2 * chunk_line_bytes];  // Of unit length.
};

// With D[i][j] the decay from token j to token i, and L the strict lower triangle of diag(beta) K K^T * D.
struct ChunkWeights {
  // Row i of (I + L)^-1 diag(beta), then row i of Q K^T * D.
  std::byte triangles[chunk_line_bytes];
  float decay_from_start[chunk_rows];
  float decay_to_end[chunk_rows];
};

struct ValueChunk {
  // The scan replaces the values with the readouts S^T q: not swizzled, and with each run of eight pairs of columns in
  // the tensor cores' order, 0 4 1 5 2 6 3 7.
  std::byte values[2 * chunk_line_bytes];
  ChunkWeights weights;
};

}  // namespace pergola::cuda::delta
