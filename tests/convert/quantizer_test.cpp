#include "convert/quantizer.h"

#include <gmock/gmock.h>

#include <cmath>

#include "convert/rates.h"
#include "convert/rig.h"
#include "formats/synthetic.h"
#include "formats/trellis.h"

namespace pergola::convert {
namespace {

constexpr std::array all_rates = {2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16};

Matrix matrix_of(const Table& weights) {
  return {.name = "weights",
          .outputs = static_cast<int>(weights.rows),
          .inputs = static_cast<int>(weights.columns),
          .bytes = std::as_bytes(std::span(weights.values))};
}

// By the format's scalar decoder.
Table decoded(const Matrix& matrix) {
  Table grid(matrix.outputs, matrix.inputs);
  grid.values = decode_matrix(matrix);
  return grid;
}

class Quantizing : public DeviceTest {
 protected:
  // Of [output][input] weights, as [token][output].
  Table outputs(const Table& inputs, const Table& weights) {
    Table transposed(padded(weights.columns), padded(weights.rows));
    for (size_t row = 0; row < weights.rows; ++row) {
      for (size_t column = 0; column < weights.columns; ++column) transposed[column][row] = weights[row][column];
    }
    return product(put(inputs), put(transposed));
  }

  // Tokens whose inputs are strongly correlated, as a model's are.
  Table correlated_inputs(size_t tokens, unsigned seed) {
    Table mixing = gaussian(128, 128, 99);
    for (size_t row = 0; row < mixing.rows; ++row) scale(1 / (8 + static_cast<float>(row)), mixing.span(row));
    return product(put(gaussian(tokens, 128, seed)), put(mixing));
  }

  Moments moments_of(const Table& inputs) {
    Moments moments(arithmetic(), static_cast<int>(inputs.columns));
    moments.add(put(inputs));
    moments.finish();
    return moments;
  }
};
ON_EVERY_BACKEND(Quantizing);

// No code can leave less than 4^-bits of a Gaussian's variance. A scalar one leaves 1.45 to 2.7 times that.
TEST_P(Quantizing, EveryRateComesNearTheBoundOnDistortion) {
  const Table weights = gaussian(128, 128, 3, 0.02F);
  for (const int rate : all_rates) {
    const double error = relative_error(weights, decoded(quantize(arithmetic(), {matrix_of(weights), rate}).matrix));
    EXPECT_GT(std::ldexp(error, rate), 1) << rate;
    EXPECT_LT(std::ldexp(error, rate), rate <= 8 ? 1.2 : 1.5) << rate;
  }
}

TEST_P(Quantizing, FeedbackMovesErrorsToWhereInputsAreSmall) {
  const Table weights = gaussian(128, 128, 4);
  const Moments moments = moments_of(correlated_inputs(2048, 5));
  const Table unseen = correlated_inputs(512, 6);
  const auto error_of = [&](const OwnedMatrix& result) {
    return relative_error(outputs(unseen, weights), outputs(unseen, decoded(result.matrix)));
  };
  const MatrixJob job{matrix_of(weights), 6, &moments};
  const double error = error_of(quantize(arithmetic(), job));
  // With H = F^T D F in blocks of 16, ideal feedback leaves tr(D) / tr(H): 0.294 +- 0.007 for such inputs.
  EXPECT_NEAR(error / error_of(quantize(arithmetic(), {matrix_of(weights), 6})), 0.294, 0.02);
  EXPECT_NEAR(error_of(imitate_quantization(arithmetic(), job)) / error, 1, 0.25);
}

TEST_P(Quantizing, OddSizesOutliersAndZerosSurviveInAnySlicesAndThreads) {
  Table weights = gaussian(200, 80, 7);
  scale(0, weights.span(3));
  scale(1000, weights.span(150));
  Table inputs = gaussian(512, 128, 8);
  for (size_t token = 0; token < inputs.rows; ++token) {
    inputs[token][5] = 0;
    inputs[token][6] *= 100;
    scale(0, inputs.span(token).subspan(80));
  }
  Moments moments(arithmetic(), 80);
  moments.add(put(inputs));
  moments.finish();
  MatrixJob job{matrix_of(weights), 8, &moments};
  const OwnedMatrix whole = quantize(arithmetic(), job);
  Table result = decoded(whole.matrix);
  EXPECT_THAT(std::vector(result[3], result[4]), ::testing::Each(0));

  job.slice_outputs = 128;
  EXPECT_EQ(quantize(*make_arithmetic({.kind = kind(), .thread_count = 2}), job).bytes, whole.bytes);

  for (Table* grid : {&weights, &result}) scale(0.001F, grid->span(150));
  EXPECT_LT(relative_error(outputs(inputs, weights), outputs(inputs, result)), 1.0 / 256);
}

TEST_P(Quantizing, ZeroWeightsAndUnseenInputsAreNoFault) {
  const Table zeros(128, 128);
  const Moments moments = moments_of(gaussian(256, 128, 1));
  EXPECT_THAT(decode_matrix(quantize(arithmetic(), {matrix_of(zeros), 8, &moments}).matrix), ::testing::Each(0));
  const Table weights = gaussian(128, 128, 2);
  const Moments unseen = moments_of(zeros);
  EXPECT_EQ(quantize(arithmetic(), {matrix_of(weights), 8, &unseen}).bytes,
            quantize(arithmetic(), {matrix_of(weights), 8}).bytes);
}

TEST_P(Quantizing, DriftIsUndoneOnlyWhereItIsReal) {
  const Table real = gaussian(128, 128, 1, 0.1F);
  const auto learned = [&](bool is_real) {
    Moments moments(arithmetic(), 128, Moments::Drift::of_outputs, 128);
    for (unsigned call = 0; call < 4; ++call) {
      const Grid inputs = put(gaussian(512, 128, 10 + call));
      moments.add(inputs, put(is_real ? product(inputs, put(real)) : gaussian(512, 128, 20 + call, 1.13F)));
    }
    moments.finish();
    Grid change = zeros(arithmetic(), 128, 128);
    moments.correct(arithmetic(), change, 0);
    return get(change);
  };
  EXPECT_LT(relative_error(real, learned(true)), 0.02);
  // Plain least squares would fit 128 / 2048 of the noise.
  const Table noise = learned(false);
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
