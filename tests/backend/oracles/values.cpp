#include "backend/oracles/values.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <numeric>

#include "core/numeric.h"

namespace pergola::testing {
namespace {

double uniform(uint64_t seed, uint64_t index) {
  return (static_cast<double>(random_bits(seed, index) >> 11) + 0.5) * 0x1p-53;
}

uint16_t half_bits_of(double value) { return std::bit_cast<uint16_t>(static_cast<_Float16>(value)); }

template <typename Value>
void put(std::byte* place, Value value) {
  std::memcpy(place, &value, sizeof value);
}

// Overwrites a random block's floating-point fields, so that its weights are finite, centred and in proportion to
// `scale`. A block of the plain types is one weight.
void set_scale(TensorType type, std::byte* block, double scale) {
  const auto set_pair = [&](int offset, double ratio) {
    put(block + offset, half_bits_of(scale));
    put(block + offset + 2, half_bits_of(scale * ratio));
  };
  switch (type) {
      // clang-format off
    case TensorType::f32: put(block, static_cast<float>(scale)); break;
    case TensorType::bf16: put(block, static_cast<uint16_t>(std::bit_cast<uint32_t>(static_cast<float>(scale)) >> 16)); break;
    case TensorType::q4_1: set_pair(0, -7.5); break;
    case TensorType::q5_1: set_pair(0, -15.5); break;
    case TensorType::q2_k: set_pair(80, 1.5); break;
    case TensorType::q4_k: set_pair(0, 7.5); break;
    case TensorType::q5_k: set_pair(0, 15.5); break;
    case TensorType::q3_k: put(block + 108, half_bits_of(scale)); break;
    case TensorType::q6_k: put(block + 208, half_bits_of(scale)); break;
    case TensorType::mxfp4: block[0] = static_cast<std::byte>(127 + std::lround(std::log2(std::abs(scale)))); break;
      // clang-format on
    case TensorType::iq1_m:
      for (int nibble = 0; nibble < 4; ++nibble) {
        std::byte& place = block[49 + 2 * nibble];
        place = (place & std::byte{15}) | static_cast<std::byte>(half_bits_of(scale) >> (4 * nibble) << 4);
      }
      break;
    default:
      put(block, half_bits_of(scale));
  }
}

void set_scales(const Matrix& matrix, std::span<std::byte> bytes, uint64_t seed, double scale) {
  const BlockGeometry geometry = block_geometry(matrix.type);
  for (size_t block = 0; block < bytes.size() / geometry.bytes; ++block) {
    const double spread = uniform(seed, block);
    set_scale(matrix.type, &bytes[block * geometry.bytes],
              scale * (geometry.weights == 1 ? spread - 0.5 : spread + 0.5));
  }
}

std::vector<float> signed_scales(int count, uint64_t seed, double size) {
  std::vector<float> scales(count);
  for (int index = 0; index < count; ++index) {
    const double value = 2 * uniform(seed, index) - 1;
    scales[index] = static_cast<_Float16>(size * (value + std::copysign(0.5, value)));
  }
  return scales;
}

template <typename Value>
std::vector<Value> repeat(std::span<const Value> values, size_t count) {
  std::vector<Value> result;
  result.reserve(count + values.size());
  while (result.size() < count) result.insert(result.end(), values.begin(), values.end());
  result.resize(count);
  return result;
}

OwnedMatrix own(TensorType type, int outputs, int inputs, std::shared_ptr<const std::vector<std::byte>> storage) {
  return {{.name = "test", .type = type, .outputs = outputs, .inputs = inputs, .bytes = *storage}, std::move(storage)};
}

}  // namespace

std::vector<float> random_values(size_t count, uint64_t seed, float deviation, float mean) {
  std::vector<float> values(count);
  for (size_t index = 0; index < count; ++index) {
    const double radius = std::sqrt(-2 * std::log(uniform(seed, 2 * index)));
    const double angle = 2 * std::numbers::pi * uniform(seed, 2 * index + 1);
    values[index] = static_cast<float>(mean + deviation * radius * std::cos(angle));
  }
  return values;
}

OwnedMatrix random_matrix(WeightFormat format, int outputs, int inputs, uint64_t seed) {
  const bool trellis = format.type == TensorType::exl3;
  const int padded_outputs = round_up(outputs, hadamard_width);
  const int padded_inputs = round_up(inputs, hadamard_width);
  const BlockGeometry geometry = block_geometry(format.type);
  const size_t size = trellis ? static_cast<size_t>(padded_outputs) * padded_inputs / 16 * format.half_bits
                              : static_cast<size_t>(outputs) * inputs / geometry.weights * geometry.bytes;
  const auto bytes = std::make_shared<std::vector<std::byte>>(size);
  for (size_t index = 0; index < size; ++index) {
    (*bytes)[index] = static_cast<std::byte>(random_bits(seed, index / 8) >> (index % 8 * 8));
  }
  OwnedMatrix matrix = own(format.type, outputs, inputs, bytes);
  const uint64_t scale_seed = random_bits(seed, size);
  if (trellis) {
    matrix.half_bits = format.half_bits;
    matrix.codebook = format.codebook;
    matrix.input_scales = signed_scales(padded_inputs, scale_seed, 1 / std::sqrt(inputs));
    matrix.output_scales = signed_scales(padded_outputs, scale_seed + 1, 1);
    return matrix;
  }
  std::vector<float> row(inputs);
  set_scales(matrix, std::span(*bytes).first(size / outputs), scale_seed, 1);
  decode_row(matrix, 0, row);
  set_scales(matrix, *bytes, scale_seed, 1 / std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0)));
  return matrix;
}

OwnedMatrix matrix_of(std::span<const float> weights, int outputs, int inputs) {
  const auto bytes = std::as_bytes(weights);
  return own(TensorType::f32, outputs, inputs, std::make_shared<std::vector<std::byte>>(bytes.begin(), bytes.end()));
}

OwnedMatrix identity_matrix(int outputs, int inputs, int first) {
  const auto bytes = std::make_shared<std::vector<std::byte>>(sizeof(uint16_t) * outputs * inputs);
  for (size_t output = 0; output < static_cast<size_t>(std::min(outputs, inputs - first)); ++output) {
    put(&(*bytes)[sizeof(uint16_t) * (output * inputs + first + output)], half_bits_of(1));
  }
  return own(TensorType::f16, outputs, inputs, bytes);
}

std::vector<double> widen(std::span<const float> values) { return {values.begin(), values.end()}; }

std::vector<double> normalized(std::span<const double> rows, std::span<const float> weight, double epsilon) {
  const size_t width = weight.size();
  std::vector<double> result(rows.size());
  for (size_t start = 0; start < rows.size(); start += width) {
    const auto row = rows.subspan(start, width);
    const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
    const double scale = 1 / std::sqrt(squares / static_cast<double>(width) + epsilon);
    for (size_t index = 0; index < width; ++index) result[start + index] = row[index] * scale * weight[index];
  }
  return result;
}

std::vector<double> multiplied(const Matrix& matrix, std::span<const double> rows) {
  const std::vector<float> weights = decode_matrix(matrix);
  const size_t inputs = matrix.inputs;
  const size_t outputs = matrix.outputs;
  const size_t row_count = rows.size() / inputs;
  std::vector<double> products(row_count * outputs);
  for (size_t output = 0; output < outputs; ++output) {
    const float* first = &weights[output * inputs];
    for (size_t row = 0; row < row_count; ++row) {
      products[row * outputs + output] = std::transform_reduce(first, first + inputs, &rows[row * inputs], 0.0);
    }
  }
  return products;
}

std::vector<double> fed_forward(const Matrix& gate, const Matrix& up, const Matrix& down,
                                std::span<const double> rows) {
  std::vector<double> inner = multiplied(gate, rows);
  std::ranges::transform(inner, multiplied(up, rows), inner.begin(),
                         [](double gated, double value) { return gated / (1 + std::exp(-gated)) * value; });
  return multiplied(down, inner);
}

std::vector<float> repeated(std::span<const float> values, size_t count) { return repeat(values, count); }
std::vector<double> repeated(std::span<const double> values, size_t count) { return repeat(values, count); }

double relative_error(std::span<const float> actual, std::span<const double> expected) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  if (actual.size() != expected.size() || actual.empty()) return infinity;
  double differences = 0;
  double squares = 0;
  for (size_t index = 0; index < actual.size(); ++index) {
    differences += (actual[index] - expected[index]) * (actual[index] - expected[index]);
    squares += expected[index] * expected[index];
  }
  if (!std::isfinite(differences)) return infinity;
  return differences == 0 ? 0 : std::sqrt(differences / squares);
}

double worst_row_error(std::span<const float> actual, std::span<const double> expected, size_t width) {
  if (actual.size() != expected.size() || actual.empty()) return std::numeric_limits<double>::infinity();
  double worst = 0;
  for (size_t start = 0; start < actual.size(); start += width) {
    worst = std::max(worst, relative_error(actual.subspan(start, width), expected.subspan(start, width)));
  }
  return worst;
}

}  // namespace pergola::testing
