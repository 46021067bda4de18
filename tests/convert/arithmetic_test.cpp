#include <gmock/gmock.h>

#include <bit>
#include <cmath>

#include "convert/rig.h"
#include "formats/scalars.h"
#include "formats/trellis.h"

namespace pergola::convert {
namespace {

using ::testing::FloatNear;
using ::testing::Pointwise;

class Computing : public DeviceTest {
 protected:
  // Returns the tiles.
  static std::vector<std::byte> encode(Arithmetic& arithmetic, int rate, Table& band) {
    std::vector<std::byte> bytes(band.columns / trellis_tile_side * trellis_tile_bytes(rate));
    const Memory tiles = arithmetic.allocate(bytes.size());
    Grid values = to_device(arithmetic, band.values, band.rows);
    arithmetic.encode(rate, values, tiles.get());
    arithmetic.download(bytes, tiles.get());
    band.values = to_host(arithmetic, values);
    return bytes;
  }

  static Table decode(int rate, std::span<const std::byte> bytes) {
    const size_t tile_count = bytes.size() / trellis_tile_bytes(rate);
    Table band(trellis_tile_side, tile_count * trellis_tile_side);
    for (size_t tile = 0; tile < tile_count; ++tile) {
      for (int position = 0; position < trellis_tile_weights; ++position) {
        band[trellis_input(position)][tile * trellis_tile_side + trellis_output(position)] =
            codebook_values(Codebook::mul1)[trellis_window(&bytes[tile * trellis_tile_bytes(rate)], rate, position)];
      }
    }
    return band;
  }
};
ON_EVERY_BACKEND(Computing);

TEST_P(Computing, TermsSpreadRowsAndColumnsAndTakeTransposes) {
  const Table first = gaussian(301, 70, 1);
  const Table by_row = gaussian(70, 1, 2);
  const Table by_column = gaussian(1, 301, 3);
  const std::array grids = {put(first), put(by_row), put(by_column)};
  const Terms terms(3, grids[0].view().transposed(), grids[1], grids[2]);
  Table expected = gaussian(70, 310, 4);
  Grid actual = put(expected);
  arithmetic().combine(actual.view().strip(5, 301), -2, terms);
  std::vector<double> by_rows(70);
  std::vector<double> by_columns(301);
  for (size_t row = 0; row < 70; ++row) {
    for (size_t column = 0; column < 301; ++column) {
      const float term = 3 * first[column][row] * by_row[row][0] * by_column[0][column];
      expected[row][5 + column] = -2 * expected[row][5 + column] + term;
      by_rows[row] += term;
      by_columns[column] += term;
    }
  }
  EXPECT_THAT(get(actual).values, Pointwise(FloatNear(1e-5F), expected.values));
  EXPECT_THAT(row_sums(arithmetic(), terms), Pointwise(::testing::DoubleNear(1e-4), by_rows));
  EXPECT_THAT(row_sums(arithmetic(), terms.transposed()), Pointwise(::testing::DoubleNear(1e-4), by_columns));

  arithmetic().combine(actual, 1, Terms(NAN));
  arithmetic().combine(actual, 0, Terms(7));
  EXPECT_THAT(get(actual).values, ::testing::Each(7));
}

TEST_P(Computing, WeightsComeInEveryTypeAndLeaveInHalves) {
  Table weights = gaussian(40, 300, 1);
  std::vector<uint16_t> brain;
  std::vector<uint16_t> halves;
  for (float& value : weights.values) {
    value = std::rint(value * 16) / 16;
    brain.push_back(std::bit_cast<uint32_t>(value) >> 16);
    halves.push_back(narrow_f16(value));
  }
  for (const auto& [type, bytes] : {std::pair(TensorType::f32, std::as_bytes(std::span(weights.values))),
                                    {TensorType::bf16, std::as_bytes(std::span(brain))},
                                    {TensorType::f16, std::as_bytes(std::span(halves))}}) {
    Grid grid = zeros(arithmetic(), 384, 128);
    load_weights(arithmetic(), {.type = type, .outputs = 40, .inputs = 300, .bytes = bytes}, 3,
                 grid.view().transposed());
    std::vector<uint16_t> actual(37 * 300);
    const Memory narrowed = arithmetic().allocate(2 * actual.size());
    arithmetic().narrow(grid.view().part(0, 300, 0, 37).transposed(), narrowed.get());
    arithmetic().download(std::as_writable_bytes(std::span(actual)), narrowed.get());
    EXPECT_TRUE(std::ranges::equal(actual, std::span(halves).subspan(900)));
  }
}

TEST_P(Computing, ProbabilitiesAndRoundingFollowTheirDefinitions) {
  Table expected = gaussian(3, 2500, 1, 30);
  Grid actual = put(expected);
  arithmetic().round(actual, 0.25F);
  arithmetic().log_softmax(actual.view().strip(0, 2400));
  arithmetic().exponentiate(actual.view().strip(0, 2400));
  for (float& value : expected.values) value = std::rint(value * 4) / 4;
  for (size_t row = 0; row < expected.rows; ++row) {
    double sum = 0;
    for (const double logit : expected.span(row).first(2400)) sum += std::exp(logit);
    for (float& logit : expected.span(row).first(2400)) logit = static_cast<float>(std::exp(double{logit}) / sum);
  }
  EXPECT_THAT(get(actual).values, Pointwise(FloatNear(1e-6F), expected.values));
}

TEST_P(Computing, RotationIsTheFormatsOnBothSides) {
  Table expected = gaussian(256, 384, 1);
  Grid actual = put(expected);
  arithmetic().rotate(actual);
  for (int side = 0; side < 2; ++side) {
    hadamard_transform(expected.values);
    expected = get(put(expected).view().transposed());
  }
  EXPECT_LT(relative_error(expected, get(actual)), 1e-12);
}

TEST_P(Computing, ProductsMatchPlainSums) {
  const Table left = gaussian(148, 144, 1);
  const Table right = gaussian(148, 320, 2);
  const Table actual = product(put(left).view().transposed(), put(right));
  for (size_t row = 0; row < actual.rows; row += 13) {
    for (size_t column = 0; column < actual.columns; column += 7) {
      double sum = 0;
      for (size_t step = 0; step < left.rows; ++step) sum += double{left[step][row]} * right[step][column];
      ASSERT_NEAR(actual[row][column], sum, 1e-4);
    }
  }
  EXPECT_EQ(product(copy_of(arithmetic(), put(left).view().transposed()), put(right)).values, actual.values);
}

// Rounding to BF16 errs by 2^-9 of a value at most, on each side.
TEST_P(Computing, SumsOverTokensAddUpAtAnyScale) {
  const size_t width = on_gpu() ? 2304 : 256;
  const Grid left = put(gaussian(333, width, 1, 1e7F));
  const Grid right = put(gaussian(333, 128, 2, 1e-9F));
  Grid square = zeros(arithmetic(), width, width);
  Grid cross = zeros(arithmetic(), width, 128);
  for (const auto& [first, count] : {std::pair(0, 1), {1, 332}}) {
    const ConstView tokens = left.view().band(first, count);
    arithmetic().add_token_products(tokens, tokens, square, Triangle::upper);
    arithmetic().add_token_products(tokens, right.view().band(first, count), cross, Triangle::both);
  }
  arithmetic().mirror(square);
  EXPECT_LT(relative_error(product(left.view().transposed(), left), get(square)), 2 * 0x1p-18);
  EXPECT_LT(relative_error(product(left.view().transposed(), right), get(cross)), 2 * 0x1p-18);
}

TEST_P(Computing, TheFactorSolvesItsSystem) {
  const Grid samples = put(gaussian(640, 384, 1));
  Table square = product(samples.view().transposed(), samples);
  const Table expected = gaussian(384, 64, 2);
  Grid factor = put(square);
  Grid values = put(product(factor, put(expected)));
  ASSERT_TRUE(factorize(arithmetic(), factor));
  solve(arithmetic(), factor.view().transposed(), values);
  solve(arithmetic(), factor, values);
  EXPECT_LT(relative_error(expected, get(values)), 1e-9);

  square[300][300] = -1;
  EXPECT_FALSE(factorize(arithmetic(), put(square).view()));
  EXPECT_FALSE(factorize(arithmetic(), zeros(arithmetic(), 64, 64).view()));
}

TEST_P(Computing, AnyTileIsFoundAgainFromItsValues) {
  for (const int rate : {2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16}) {
    std::vector<std::byte> bytes(trellis_tile_bytes(rate));
    for (size_t index = 0; index < bytes.size(); ++index)
      bytes[index] = static_cast<std::byte>(random_bits(rate, index));
    const Table expected = decode(rate, bytes);
    Table actual = expected;
    bytes = encode(arithmetic(), rate, actual);
    EXPECT_EQ(decode(rate, bytes).values, actual.values) << rate;
    EXPECT_LT(relative_error(expected, actual), 1e-6) << rate;
  }
}

// A GPU shares tiles out by its size and its memory, and searches in half precision.
TEST_P(Computing, WideBandsComeOutAlikeInAnyMemoryAndAsWellAsOnTheCpu) {
  const size_t compared = on_gpu() ? 2048 : 32;
  for (const int rate : {5, 8, 12, 16}) {
    Table targets = gaussian(trellis_tile_side, on_gpu() ? 16 * 700 : 64, rate, rate > 8 ? 0.75F : 0.9F);
    targets[3][compared + 3] = 1e6F;
    Table values = targets;
    const std::vector<std::byte> bytes = encode(arithmetic(), rate, values);
    EXPECT_TRUE(decode(rate, bytes).values == values.values) << rate;
    Table again = targets;
    EXPECT_TRUE(encode(*make_arithmetic({.kind = kind(), .thread_count = 2}, 256 << 20), rate, again) == bytes) << rate;

    const Table start = get(put(targets).view().strip(0, compared));
    Table reference = start;
    encode(*make_arithmetic({.thread_count = 2}), rate, reference);
    EXPECT_LT(relative_error(start, get(put(values).view().strip(0, compared))),
              1.02 * relative_error(start, reference))
        << rate;
  }
}

}  // namespace
}  // namespace pergola::convert
