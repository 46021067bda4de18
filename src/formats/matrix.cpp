#include "formats/matrix.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/numeric.h"
#include "formats/blocks.h"
#include "formats/trellis.h"

namespace pergola {
namespace {

size_t row_bytes(const Matrix& matrix) {
  const size_t inputs = matrix.inputs;
  if (matrix.type == TensorType::exl3_embedding) {
    return divide_up<size_t>(inputs, embedding_record_weights) * embedding_record_bytes(matrix.half_bits);
  }
  if (matrix.type == TensorType::exl3) fail("{} is an EXL3 matrix, which has no separate rows", matrix.name);
  const BlockGeometry geometry = block_geometry(matrix.type);
  return inputs / geometry.weights * geometry.bytes;
}

void make_bytes(const SyntheticBytes& recipe, size_t offset, std::span<std::byte> destination) {
  // Repeated to this length, the masks cover a word from any phase, and a step wraps at most once.
  const size_t period = round_up<size_t>(8, recipe.keep.size());
  std::vector<uint8_t> keep(period + 8);
  std::vector<uint8_t> force(period + 8);
  for (size_t index = 0; index < keep.size(); ++index) {
    keep[index] = recipe.keep[index % recipe.keep.size()];
    force[index] = recipe.force[index % recipe.force.size()];
  }
  size_t word_index = offset / 8;
  size_t phase = word_index * 8 % period;
  const auto next_word = [&] {
    uint64_t kept = 0;
    uint64_t forced = 0;
    std::memcpy(&kept, &keep[phase], 8);
    std::memcpy(&forced, &force[phase], 8);
    phase = phase + 8 < period ? phase + 8 : phase + 8 - period;
    return (random_bits(recipe.seed, word_index++) & kept) | forced;
  };
  size_t done = std::min(8 - offset % 8, destination.size());
  uint64_t word = next_word() >> offset % 8 * 8;
  std::memcpy(destination.data(), &word, done);
  for (; done + 8 <= destination.size(); done += 8) {
    word = next_word();
    std::memcpy(&destination[done], &word, 8);
  }
  word = next_word();
  std::memcpy(destination.data() + done, &word, destination.size() - done);
}

// W = diag(output scales) H Q^T H diag(input scales), one run of outputs at a time.
std::vector<float> decode_rotated(const Matrix& matrix) {
  std::vector<float> inner = decode_trellis(matrix);
  hadamard_transform(inner);
  const size_t padded_inputs = matrix.input_scales.size();
  const size_t padded_outputs = matrix.output_scales.size();
  const size_t outputs = matrix.outputs;
  const size_t inputs = matrix.inputs;
  std::vector<float> weights(outputs * inputs);
  constexpr size_t run = trellis_tile_side;
  std::vector<float> rows(run * padded_inputs);
  for (size_t first = 0; first < outputs; first += run) {
    for (size_t input = 0; input < padded_inputs; ++input) {
      for (size_t row = 0; row < run; ++row) {
        rows[row * padded_inputs + input] = inner[input * padded_outputs + first + row];
      }
    }
    hadamard_transform(rows);
    for (size_t output = first; output < std::min(first + run, outputs); ++output) {
      for (size_t input = 0; input < inputs; ++input) {
        weights[output * inputs + input] =
            rows[(output - first) * padded_inputs + input] * matrix.input_scales[input] * matrix.output_scales[output];
      }
    }
  }
  return weights;
}

}  // namespace

size_t Matrix::byte_count() const {
  if (type != TensorType::exl3) return outputs * row_bytes(*this);
  return round_up<size_t>(outputs, hadamard_width) * round_up<size_t>(inputs, hadamard_width) * half_bits / 16;
}

void read_bytes(const Matrix& matrix, size_t offset, std::span<std::byte> destination) {
  if (offset > matrix.byte_count() || destination.size() > matrix.byte_count() - offset) {
    fail("a read of {} bytes at {} goes past the end of {}", destination.size(), offset, matrix.name);
  }
  if (destination.empty()) return;
  if (matrix.synthetic) {
    make_bytes(*matrix.synthetic, offset, destination);
  } else {
    std::memcpy(destination.data(), matrix.bytes.data() + offset, destination.size());
  }
}

void decode_row(const Matrix& matrix, int row, std::span<float> weights) {
  if (row < 0 || row >= matrix.outputs) fail("{} has no row {}", matrix.name, row);
  const size_t size = row_bytes(matrix);
  const std::byte* stored = nullptr;
  if (matrix.synthetic) {
    thread_local std::vector<std::byte> made;
    made.resize(size);
    make_bytes(*matrix.synthetic, row * size, made);
    stored = made.data();
  } else {
    stored = matrix.bytes.data() + row * size;
  }
  if (matrix.type == TensorType::exl3_embedding) {
    decode_embedding_row(matrix, stored, weights.first(matrix.inputs));
  } else {
    decode_blocks(matrix.type, stored, weights.first(matrix.inputs));
  }
}

std::vector<float> decode_matrix(const Matrix& matrix) {
  if (matrix.type == TensorType::exl3) return decode_rotated(matrix);
  const size_t inputs = matrix.inputs;
  std::vector<float> weights(matrix.outputs * inputs);
  for (int row = 0; row < matrix.outputs; ++row) decode_row(matrix, row, std::span(weights).subspan(row * inputs));
  return weights;
}

}  // namespace pergola
