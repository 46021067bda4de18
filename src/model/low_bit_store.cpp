#include "model/low_bit_store.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/thread_pool.h"
#include "formats/scalars.h"

namespace pergola {
namespace {

constexpr BlockGeometry block = block_geometry(TensorType::q4_0);

// A half-precision scale, then weights i and i + 16 in the halves of byte i; each is scale * (code - 8).
void encode_block(std::span<const float> weights, std::byte* stored) {
  const uint16_t scale =
      narrow_f16(std::ranges::max(weights, {}, [](float weight) { return std::abs(weight); }) / -8.0);
  const float inverse = widen_f16(scale) != 0 ? 1 / widen_f16(scale) : 0;
  const auto code = [&](int index) {
    return static_cast<int>(std::fmin(std::fmax(weights[index] * inverse + 8.5F, 0.0F), 15.0F));
  };
  std::memcpy(stored, &scale, sizeof(scale));
  for (int index = 0; index < block.weights / 2; ++index) {
    stored[sizeof(scale) + index] = static_cast<std::byte>(code(index) | code(index + block.weights / 2) << 4);
  }
}

}  // namespace

bool has_many_bits(const Matrix& matrix) {
  return matrix.type != TensorType::exl3 && block_geometry(matrix.type).bytes >= block_geometry(matrix.type).weights;
}

void LowBitStore::round(std::span<Matrix> matrices) {
  ThreadPool threads(reads_bytes() ? 0 : 1);
  for (Matrix& matrix : matrices) {
    if (!has_many_bits(matrix) || matrix.inputs % block.weights != 0) continue;
    const Matrix source = matrix;
    matrix = {.name = source.name, .type = TensorType::q4_0, .outputs = source.outputs, .inputs = source.inputs};
    if (!reads_bytes()) continue;
    std::vector<std::byte>& bytes = bytes_.emplace_back(matrix.byte_count());
    matrix.bytes = bytes;
    std::vector<std::vector<float>> rows(threads.thread_count(), std::vector<float>(matrix.inputs));
    const size_t row_blocks = matrix.inputs / block.weights;
    threads.for_each(matrix.outputs, [&](size_t row, int thread) {
      decode_row(source, static_cast<int>(row), rows[thread]);
      for (size_t index = 0; index < row_blocks; ++index) {
        encode_block(std::span(rows[thread]).subspan(index * block.weights, block.weights),
                     &bytes[(row * row_blocks + index) * block.bytes]);
      }
    });
  }
}

const Projection* LowBitStore::add(std::span<const Matrix> matrices) {
  std::vector<Matrix> rounded(matrices.begin(), matrices.end());
  round(rounded);
  return store_.add(rounded);
}

const Experts* LowBitStore::add(const ExpertMatrices& matrices) {
  ExpertMatrices rounded = matrices;
  for (std::vector<Matrix>* list : {&rounded.gates, &rounded.ups, &rounded.downs}) round(*list);
  return store_.add(rounded);
}

}  // namespace pergola
