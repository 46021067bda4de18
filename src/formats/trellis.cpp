#include "formats/trellis.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/numeric.h"
#include "formats/scalars.h"

namespace pergola {
namespace {

double exact_codebook_value(Codebook codebook, uint32_t window) {
  const auto [multiplier, addend] = codebook_hash(codebook);
  const uint32_t hash = multiplier * window + addend;
  if (codebook == Codebook::mul1) {
    const uint32_t sum = (hash & 255) + (hash >> 8 & 255) + (hash >> 16 & 255) + (hash >> 24);
    return double{mul1_slope} * sum + mul1_offset;
  }
  const uint32_t halves = (hash & 0x8FFF8FFFU) ^ 0x3B603B60U;
  return double{widen_f16(halves & 0xFFFF)} + widen_f16(halves >> 16);
}

template <Codebook codebook>
std::span<const float, 65536> codebook_table() {
  static const std::vector<float> table = [] {
    std::vector<float> values(65536);
    for (uint32_t window = 0; window < values.size(); ++window) {
      values[window] = widen_f16(narrow_f16(exact_codebook_value(codebook, window)));
    }
    return values;
  }();
  return std::span<const float, 65536>(table);
}

}  // namespace

uint16_t trellis_window(const std::byte* tile, int half_bits, int position) {
  // The ring takes each 32-bit word from its highest bit down, and the first windows reach back into the last word.
  const int last_bit = (position + 1) * half_bits / 2 - 1;
  const int word = last_bit / 32;
  const int previous = (word == 0 ? trellis_tile_bytes(half_bits) / 4 : word) - 1;
  const uint64_t pair =
      uint64_t{load_unaligned<uint32_t>(tile + 4 * previous)} << 32 | load_unaligned<uint32_t>(tile + 4 * word);
  return static_cast<uint16_t>(pair >> (31 - last_bit % 32));
}

std::span<const float, 65536> codebook_values(Codebook codebook) {
  if (codebook == Codebook::mul1) return codebook_table<Codebook::mul1>();
  return codebook == Codebook::mcg ? codebook_table<Codebook::mcg>() : codebook_table<Codebook::three_instruction>();
}

void hadamard_transform(std::span<float> values, int width) {
  // Every round pairs neighbours and sends sums and differences to the two halves, so all rounds vectorise alike.
  const float scale = 1.0F / std::sqrt(static_cast<float>(width));
  const int half = width / 2;
  std::vector<float> spare(width);
  for (size_t start = 0; start < values.size(); start += width) {
    float* source = &values[start];
    float* target = spare.data();
    for (int done = 1; done < width; done *= 2) {
      for (int pair = 0; pair < half; ++pair) {
        const float first = source[2 * pair];
        const float second = source[2 * pair + 1];
        target[pair] = first + second;
        target[half + pair] = first - second;
      }
      std::swap(source, target);
    }
    for (int index = 0; index < width; ++index) values[start + index] = source[index] * scale;
  }
}

std::vector<float> decode_trellis(const Matrix& matrix) {
  const size_t inputs = round_up(matrix.inputs, hadamard_width);
  const size_t outputs = round_up(matrix.outputs, hadamard_width);
  const auto codebook = codebook_values(matrix.codebook);
  std::vector<float> values(inputs * outputs);
  std::vector<std::byte> band(outputs / trellis_tile_side * trellis_tile_bytes(matrix.half_bits));
  for (size_t input = 0; input < inputs; input += trellis_tile_side) {
    read_bytes(matrix, input / trellis_tile_side * band.size(), band);
    const std::byte* tile = band.data();
    for (size_t output = 0; output < outputs; output += trellis_tile_side) {
      for (int position = 0; position < trellis_tile_weights; ++position) {
        values[(input + trellis_input(position)) * outputs + output + trellis_output(position)] =
            codebook[trellis_window(tile, matrix.half_bits, position)];
      }
      tile += trellis_tile_bytes(matrix.half_bits);
    }
  }
  return values;
}

void decode_embedding_row(const Matrix& matrix, const std::byte* row, std::span<float> weights) {
  const auto codebook = codebook_values(Codebook::mul1);
  const int bits = matrix.half_bits / 2;
  std::array<uint8_t, embedding_record_weights> symbols{};
  std::array<float, embedding_record_weights> values{};
  for (size_t start = 0; start < weights.size(); start += embedding_record_weights) {
    // Unlike a tile's, these symbols run from the lowest bit up. Eight of them fill `bits` bytes.
    for (int group = 0; group < embedding_record_weights / 8; ++group) {
      uint64_t packed = 0;
      for (int byte = 0; byte < bits; ++byte) packed |= static_cast<uint64_t>(row[2 + group * bits + byte]) << 8 * byte;
      for (int index = 0; index < 8; ++index) symbols[8 * group + index] = packed >> index * bits & ((1 << bits) - 1);
    }
    uint32_t window = 0;
    for (const uint8_t symbol : std::span(symbols).last(16)) window = window << bits | symbol;
    for (int index = 0; index < embedding_record_weights; ++index) {
      window = window << bits | symbols[index];
      values[index] = codebook[window & 0xFFFF];
    }
    hadamard_transform(values, embedding_record_weights);
    const float scale = widen_f16(load_unaligned<uint16_t>(row));
    const size_t count = std::min(values.size(), weights.size() - start);
    for (size_t index = 0; index < count; ++index) {
      weights[start + index] = values[index] * scale * matrix.input_scales[start + index];
    }
    row += embedding_record_bytes(matrix.half_bits);
  }
}

}  // namespace pergola
