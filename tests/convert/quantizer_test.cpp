#include "convert/quantizer.h"

#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <random>

#include "convert/rates.h"
#include "formats/synthetic.h"
#include "formats/trellis.h"

namespace pergola::convert {
namespace {

constexpr std::array all_rates = {2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16};

Grid gaussian(size_t rows, size_t columns, unsigned seed, float rms = 1) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal(0, rms);
  Grid grid(rows, columns);
  for (float& value : grid.values) value = normal(generator);
  return grid;
}

double relative_error(const Grid& expected, Grid actual) {
  add_scaled(-1, expected.values.data(), actual.values.size(), actual.values.data());
  return dot(actual.values, actual.values) / dot(expected.values, expected.values);
}

Matrix matrix_of(const Grid& weights) {
  return {.name = "weights",
          .outputs = static_cast<int>(weights.rows),
          .inputs = static_cast<int>(weights.columns),
          .bytes = std::as_bytes(std::span(weights.values))};
}

// By the format's scalar decoder.
Grid decoded(const Matrix& matrix) {
  Grid grid(matrix.outputs, matrix.inputs);
  grid.values = decode_matrix(matrix);
  return grid;
}

class Quantizing : public ::testing::Test {
 protected:
  Grid product(ConstView left, const Grid& right) {
    Grid result(left.rows, right.columns);
    arithmetic->multiply_add(1, left, right.view(), result.view(), Triangle::both);
    return result;
  }

  // Of [output][input] weights, as [token][output].
  Grid outputs(const Grid& inputs, const Grid& weights) {
    Grid transposed(padded(weights.columns), padded(weights.rows));
    for (size_t row = 0; row < weights.rows; ++row) {
      for (size_t column = 0; column < weights.columns; ++column) transposed[column][row] = weights[row][column];
    }
    return product(inputs.view(), transposed);
  }

  // Tokens whose inputs are strongly correlated, as a model's are.
  Grid correlated_inputs(size_t tokens, unsigned seed) {
    Grid mixing = gaussian(128, 128, 99);
    for (size_t row = 0; row < mixing.rows; ++row) scale(1 / (8 + static_cast<float>(row)), mixing.span(row));
    return product(gaussian(tokens, 128, seed).view(), mixing);
  }

  Moments moments_of(const Grid& inputs) {
    Moments moments(*arithmetic, static_cast<int>(inputs.columns));
    moments.add(inputs);
    moments.finish();
    return moments;
  }

  std::unique_ptr<Arithmetic> arithmetic = make_cpu_arithmetic(1);
};

TEST_F(Quantizing, ProductsMatchPlainSums) {
  const Grid left = gaussian(150, 144, 1);
  const Grid right = gaussian(150, 320, 2);
  const Grid actual = product(left.view().transposed(), right);
  for (size_t row = 0; row < actual.rows; row += 13) {
    for (size_t column = 0; column < actual.columns; column += 7) {
      double sum = 0;
      for (size_t step = 0; step < left.rows; ++step) sum += double{left[step][row]} * right[step][column];
      ASSERT_NEAR(actual[row][column], sum, 1e-4);
    }
  }
}

TEST_F(Quantizing, TheFactorSolvesItsSystem) {
  const Grid samples = gaussian(640, 384, 1);
  const Grid square = product(samples.view().transposed(), samples);
  const Grid expected = gaussian(384, 64, 2);
  Grid values = product(square.view(), expected);
  Grid factor = square;
  ASSERT_TRUE(arithmetic->factorize(factor.view()));
  arithmetic->solve(factor.view().transposed(), values.view());
  arithmetic->solve(factor.view(), values.view());
  EXPECT_LT(relative_error(expected, values), 1e-9);

  factor = square;
  factor[300][300] = -1;
  EXPECT_FALSE(arithmetic->factorize(factor.view()));
}

TEST_F(Quantizing, AnyTileIsFoundAgainFromItsValues) {
  for (const int rate : all_rates) {
    std::vector<std::byte> bytes(trellis_tile_bytes(rate));
    for (size_t index = 0; index < bytes.size(); ++index)
      bytes[index] = static_cast<std::byte>(random_bits(rate, index));
    Grid expected(16, 16);
    for (int position = 0; position < trellis_tile_weights; ++position) {
      expected[trellis_input(position)][trellis_output(position)] =
          codebook_values(Codebook::mul1)[trellis_window(bytes.data(), rate, position)];
    }
    Grid actual = expected;
    arithmetic->encode(rate, actual.view(), bytes);
    EXPECT_LT(relative_error(expected, actual), 1e-6) << rate;
  }
}

// No code can leave less than 4^-bits of a Gaussian's variance. A scalar one leaves 1.45 to 2.7 times that.
TEST_F(Quantizing, EveryRateComesNearTheBoundOnDistortion) {
  const Grid weights = gaussian(128, 128, 3, 0.02F);
  for (const int rate : all_rates) {
    const double error = relative_error(weights, decoded(quantize(*arithmetic, {matrix_of(weights), rate}).matrix));
    EXPECT_GT(std::ldexp(error, rate), 1) << rate;
    EXPECT_LT(std::ldexp(error, rate), rate <= 8 ? 1.2 : 1.5) << rate;
  }
}

TEST_F(Quantizing, FeedbackMovesErrorsToWhereInputsAreSmall) {
  const Grid weights = gaussian(128, 128, 4);
  const Moments moments = moments_of(correlated_inputs(2048, 5));
  const Grid unseen = correlated_inputs(512, 6);
  const auto error_of = [&](const OwnedMatrix& result) {
    return relative_error(outputs(unseen, weights), outputs(unseen, decoded(result.matrix)));
  };
  const MatrixJob job{matrix_of(weights), 6, &moments};
  const double error = error_of(quantize(*arithmetic, job));
  // With H = F^T D F in blocks of 16, ideal feedback leaves tr(D) / tr(H): 0.294 +- 0.007 for such inputs.
  EXPECT_NEAR(error / error_of(quantize(*arithmetic, {matrix_of(weights), 6})), 0.294, 0.02);
  EXPECT_NEAR(error_of(imitate_quantization(*arithmetic, job)) / error, 1, 0.25);
}

TEST_F(Quantizing, OddSizesOutliersAndZerosSurviveInAnySlicesAndThreads) {
  Grid weights = gaussian(200, 80, 7);
  scale(0, weights.span(3));
  scale(1000, weights.span(150));
  Grid inputs = gaussian(512, 128, 8);
  for (size_t token = 0; token < inputs.rows; ++token) {
    inputs[token][5] = 0;
    inputs[token][6] *= 100;
    scale(0, inputs.span(token).subspan(80));
  }
  Moments moments(*arithmetic, 80);
  moments.add(inputs);
  moments.finish();
  MatrixJob job{matrix_of(weights), 8, &moments};
  const OwnedMatrix whole = quantize(*arithmetic, job);
  Grid result = decoded(whole.matrix);
  EXPECT_THAT(std::vector(result[3], result[4]), ::testing::Each(0));

  job.slice_outputs = 128;
  EXPECT_EQ(quantize(*make_cpu_arithmetic(2), job).bytes, whole.bytes);

  for (Grid* grid : {&weights, &result}) scale(0.001F, grid->span(150));
  EXPECT_LT(relative_error(outputs(inputs, weights), outputs(inputs, result)), 1.0 / 256);
}

TEST_F(Quantizing, ZeroWeightsAndUnseenInputsAreNoFault) {
  const Grid zeros(128, 128);
  const Moments moments = moments_of(gaussian(256, 128, 1));
  EXPECT_THAT(decode_matrix(quantize(*arithmetic, {matrix_of(zeros), 8, &moments}).matrix), ::testing::Each(0));
  const Grid weights = gaussian(128, 128, 2);
  const Moments unseen = moments_of(zeros);
  EXPECT_EQ(quantize(*arithmetic, {matrix_of(weights), 8, &unseen}).bytes,
            quantize(*arithmetic, {matrix_of(weights), 8}).bytes);
}

TEST_F(Quantizing, DriftIsUndoneOnlyWhereItIsReal) {
  const Grid real = gaussian(128, 128, 1, 0.1F);
  const auto learned = [&](bool is_real) {
    Moments moments(*arithmetic, 128, Moments::Drift::of_outputs, 128);
    for (unsigned call = 0; call < 4; ++call) {
      const Grid inputs = gaussian(512, 128, 10 + call);
      moments.add(inputs, is_real ? product(inputs.view(), real) : gaussian(512, 128, 20 + call, 1.13F));
    }
    moments.finish();
    Grid change(128, 128);
    moments.correct(change, 0);
    return change;
  };
  EXPECT_LT(relative_error(real, learned(true)), 0.02);
  // Plain least squares would fit 128 / 2048 of the noise.
  const Grid noise = learned(false);
  EXPECT_LT(dot(noise.values, noise.values), 0.001 * dot(real.values, real.values));
}

TEST(Rates, AnyMeanIsMetFromBelowWithMoreBitsWhereTheyHelp) {
  const std::vector<Group> groups = list_groups(open_synthetic("synthetic:9b:bf16")->config());
  std::vector<double> costs;
  for (const Group& group : groups) costs.push_back(static_cast<double>(group.weight_count));
  EXPECT_THAT(choose_rates(groups, costs, 4), ::testing::Each(8));
  EXPECT_THAT(choose_rates(groups, costs, 8), ::testing::Each(16));
  costs[5] *= 30;
  costs[9] /= 30;
  for (double bits = 2; bits < 8; bits += 0.37) {
    const std::vector<int> rates = choose_rates(groups, costs, bits);
    EXPECT_THAT(bits - mean_bits(groups, rates), ::testing::AllOf(::testing::Ge(0), ::testing::Lt(0.02)));
    EXPECT_GT(rates[5], rates[9]);
    for (const int rate : rates) EXPECT_TRUE(is_trellis_rate(rate, Codebook::mul1));
  }
}

TEST(Rates, FitFollowsTheCardAndTheContext) {
  const auto model = open_synthetic("synthetic:27b:bf16");
  const auto fit = [&](const char* cards, int context) {
    return fitting_bits(*model, {}, parse_devices(cards), context);
  };
  const double bits = fit("rtx3090=15G", 32768);
  EXPECT_THAT(bits, ::testing::AllOf(::testing::Gt(3.5), ::testing::Lt(4.7)));
  EXPECT_LT(fit("rtx3090=15G", 131072), bits - 0.3);
  EXPECT_THAT([&] { fit("rtx3090=4G", 32768); },
              ::testing::ThrowsMessage<std::exception>(::testing::HasSubstr("2 bits")));
}

}  // namespace
}  // namespace pergola::convert
