#include "backend/footprint.h"
#include "backend/weight_formats.h"

namespace pergola::testing {
namespace {

constexpr int distinct_rows = 19;  // A prime, so that no tiling of rows repeats with them.

std::vector<StepSize> every_size() {
  std::vector<StepSize> sizes = {{StepKind::decode, 64},
                                 {StepKind::prefill, 5},
                                 {StepKind::prefill, 17},
                                 {StepKind::prefill, 101},
                                 {StepKind::prefill, 603}};
  for (int rows = 1; rows <= 17; ++rows) sizes.push_back({StepKind::decode, rows});
  return sizes;
}

std::vector<StepSize> some_sizes() {
  return {{StepKind::decode, 1}, {StepKind::decode, 7}, {StepKind::decode, 17}, {StepKind::prefill, 101}};
}

WorkspaceShape shape_of(int hidden, int feed_forward) {
  WorkspaceShape shape = small_shape();
  shape.config.hidden_size = hidden;
  shape.config.feed_forward_size = feed_forward;
  return shape;
}

// Small, so that what is added to them loses no bits.
std::vector<float> test_rows(int hidden) { return random_values(size_t{distinct_rows} * hidden, 11, 0.05F); }

class Project : public BackendTest {
 protected:
  using Outcome = std::function<std::vector<float>(const Step&, std::span<const float>)>;

  // Also checks that a row gets the same bits in decode steps of any size, wherever it stands in them.
  static void expect_rows(const Outcome& outcome, std::span<const float> rows, std::span<const double> expected,
                          const std::vector<StepSize>& sizes, const std::function<double(StepKind)>& tolerance) {
    const size_t width = rows.size() / distinct_rows;
    const std::vector<float> together = outcome(PlainStep(StepKind::decode, distinct_rows).step, rows);
    for (const StepSize size : sizes) {
      SCOPED_TRACE(name_of(size));
      const size_t count = size.rows * width;
      const std::vector<float> actual = outcome(PlainStep(size.kind, size.rows).step, repeated(rows, count));
      EXPECT_LT(worst_row_error(actual, repeated(expected, count), width), tolerance(size.kind));
      EXPECT_TRUE(size.kind == StepKind::prefill || actual == repeated(together, count)) << "it depends on company";
    }
  }

  static void expect_square(Rig& rig, WeightFormat format, const std::vector<StepSize>& sizes) {
    SCOPED_TRACE(name_of(format));
    const int hidden = rig.shape().config.hidden_size;
    const OwnedMatrix matrix = random_matrix(format, hidden, hidden, 1);
    const size_t before = rig->allocated_bytes();
    const Projection& projection = rig.load({matrix});
    EXPECT_EQ(rig->allocated_bytes() - before, footprint(kind(), std::array<Matrix, 1>{matrix}));

    const std::vector<float> weight = random_values(hidden, 2, 0.1F, 1);
    const float* device_weight = rig.upload(weight);
    const std::vector<float> rows = test_rows(hidden);
    const auto outcome = [&](const Step& step, std::span<const float> embeddings) {
      return rig.added_by(step, embeddings, [&] {
        rig->embed();
        rig->normalize(nullptr, device_weight, projection);
        rig->project(projection);
        rig->emit(&projection);
      });
    };
    expect_rows(outcome, rows, multiplied(matrix, normalized(widen(rows), weight, rig.shape().config.norm_epsilon)),
                sizes, [&](StepKind step) { return product_tolerance(kind(), format, step); });
  }

  static void expect_feed_forward(Rig& rig, WeightFormat format, WeightFormat up_format,
                                  const std::vector<StepSize>& sizes = some_sizes()) {
    SCOPED_TRACE(name_of(format) + " beside " + name_of(up_format));
    const ModelConfig& config = rig.shape().config;
    const OwnedMatrix gate = random_matrix(format, config.feed_forward_size, config.hidden_size, 1);
    const OwnedMatrix up = random_matrix(up_format, config.feed_forward_size, config.hidden_size, 2);
    const OwnedMatrix down = random_matrix(format, config.hidden_size, config.feed_forward_size, 3);
    const Projection& first = rig.load({gate, up});
    const Projection& last = rig.load({down});
    const std::vector<float> rows = test_rows(config.hidden_size);
    const std::vector<float> ones(config.hidden_size, 1);
    const auto outcome = [&](const Step& step, std::span<const float> embeddings) {
      return rig.sublayer(step, embeddings, first, [&] { rig->activate(first, last); }, last);
    };
    expect_rows(outcome, rows, fed_forward(gate, up, down, normalized(widen(rows), ones, config.norm_epsilon)), sizes,
                [&](StepKind step) {
                  return feed_forward_error_growth *
                         std::max(product_tolerance(kind(), format, step), product_tolerance(kind(), up_format, step));
                });
  }

  static void expect_mixed_siblings(const std::vector<WeightFormat>& formats) {
    Rig rig(kind(), shape_of(256, 1280));
    for (size_t index = 0; index < formats.size(); ++index) {
      expect_feed_forward(rig, formats[index], formats[(index + 7) % formats.size()]);
    }
  }
};

TEST_P(Project, EveryBlockTypeAtEveryRowCount) {
  Rig rig(kind(), shape_of(512, 512));
  for (const WeightFormat format : block_formats()) expect_square(rig, format, every_size());
}

TEST_P(Project, EveryTrellisRateAtEveryRowCount) {
  Rig rig(kind(), shape_of(384, 512));
  for (const WeightFormat format : trellis_formats()) expect_square(rig, format, every_size());
}

// On a GPU, weights are then expanded: to bytes where most of a model's are coarse, and else to half precision.
TEST_P(Project, LongPrompts) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU has no other kernel for them";
  WorkspaceShape shape = shape_of(512, 512);
  shape.prefill_rows = 1601;
  const std::vector<StepSize> sizes = {{StepKind::prefill, 801}, {StepKind::prefill, 1601}};
  for (const auto& formats : {block_formats(), trellis_formats()}) {
    for (const WeightFormat format : formats) {
      Rig rig(kind(), shape);
      expect_square(rig, format, sizes);
    }
  }
  Rig rig(kind(), shape);
  expect_feed_forward(rig, {TensorType::q4_k}, {TensorType::q6_k}, sizes);
  expect_feed_forward(rig, {TensorType::iq4_xs}, {TensorType::q8_0}, sizes);
  expect_feed_forward(rig, mul1_4, mcg_3, sizes);
}

TEST_P(Project, WidthThatIsNoMultipleOf128) {
  Rig rig(kind(), shape_of(576, 1536));
  for (const WeightFormat format : block_formats()) {
    if (block_geometry(format.type).weights <= 32) expect_square(rig, format, some_sizes());
  }
  expect_square(rig, mul1_4, some_sizes());
  expect_square(rig, mcg_3, some_sizes());
  expect_feed_forward(rig, {TensorType::q5_0}, {TensorType::q8_0});
  expect_feed_forward(rig, {TensorType::bf16}, {TensorType::bf16});
  expect_feed_forward(rig, mul1_4, mul1_4);
}

TEST_P(Project, RealHiddenSize) {
  Rig rig(kind(), shape_of(2560, 512));
  for (const WeightFormat format : {mul1_4, {TensorType::q4_k}}) expect_square(rig, format, some_sizes());
}

TEST_P(Project, RealFeedForwardSize) {
  Rig rig(kind(), shape_of(256, 17408));
  expect_feed_forward(rig, mul1_4, mcg_3);
  expect_feed_forward(rig, {TensorType::q6_k}, {TensorType::iq4_xs});
  expect_feed_forward(rig, {TensorType::f16}, {TensorType::q4_k});
}

TEST_P(Project, SiblingsOfMixedBlockTypes) { expect_mixed_siblings(block_formats()); }

TEST_P(Project, SiblingsOfMixedTrellisRates) { expect_mixed_siblings(trellis_formats()); }

// DeltaNet's a and b have 48 outputs in the 27B. Only `recur` reads them, so it runs twice: on the stored matrices,
// and on their decoded weights.
TEST_P(Project, FourSiblingsWithNarrowOnes) {
  WorkspaceShape shape = shape_of(256, 512);
  shape.config.delta = {.key_head_count = 4, .value_head_count = 48};
  constexpr int heads = 48;
  constexpr int width = heads * delta_head_size;
  constexpr int channels = width + 2 * 4 * delta_head_size;
  Rig rig(kind(), shape);
  DeltaLayer layer = {.config = shape.config.delta,
                      .convolution = rig.upload(random_values(size_t{channels} * convolution_taps, 1, 0.5F)),
                      .decay = rig.upload(std::vector<float>(heads, -1)),
                      .time_bias = rig.upload(std::vector<float>(heads, 0)),
                      .norm = rig.upload(std::vector<float>(delta_head_size, 1)),
                      .logs = {rig->allocate(heads * delta_log_bytes), heads * delta_log_bytes}};
  const Projection& last = rig.load({random_matrix({}, 256, width, 2)});
  const std::vector<float> rows = test_rows(256);
  const auto outcome = [&](const Projection& first, StepSize size) {
    layer.states = {rig->allocate(heads * delta_state_bytes), heads * delta_state_bytes};
    return rig.sublayer(
        PlainStep(size.kind, size.rows).step, repeated(rows, size.rows * size_t{256}), first,
        [&] { rig->recur(first, layer, last); }, last);
  };
  const auto decoded = [](const Matrix& matrix) {
    return matrix_of(decode_matrix(matrix), matrix.outputs, matrix.inputs);
  };

  using Formats = std::array<WeightFormat, 4>;
  for (const Formats& formats :
       {Formats{mul1_4, {TensorType::exl3, 10}, {TensorType::f16}, {TensorType::f16}},
        Formats{{{TensorType::q6_k}, {TensorType::q4_k}, {TensorType::q8_0}, {TensorType::f32}}},
        Formats{{{TensorType::iq4_xs}, {TensorType::q5_k}, {TensorType::bf16}, {TensorType::q4_k}}}}) {
    const std::array matrices = {random_matrix(formats[0], channels, 256, 3), random_matrix(formats[1], width, 256, 4),
                                 random_matrix(formats[2], heads, 256, 5), random_matrix(formats[3], heads, 256, 6)};
    const Projection& stored = rig.load({matrices[0], matrices[1], matrices[2], matrices[3]});
    const Projection& plain =
        rig.load({decoded(matrices[0]), decoded(matrices[1]), decoded(matrices[2]), decoded(matrices[3])});
    for (const StepSize size : {StepSize{StepKind::decode, 5}, StepSize{StepKind::prefill, 70}}) {
      SCOPED_TRACE(name_of(formats[0]) + ", " + name_of(size));
      // q, k, v and z each bring their error, and the first rows' norm magnifies that of q . k.
      EXPECT_LT(relative_error(outcome(stored, size), widen(outcome(plain, size))),
                4 * product_tolerance(kind(), formats[0], size.kind));
    }
  }
}

TEST_P(Project, RowsOfZerosGiveZeros) {
  Rig rig(kind(), small_shape());
  for (const WeightFormat format : {mul1_4, mcg_3, {TensorType::q4_k}, {TensorType::q8_0}, {TensorType::f16}}) {
    const Projection& first = rig.load({random_matrix(format, 512, 256, 1), random_matrix(format, 512, 256, 2)});
    const Projection& last = rig.load({random_matrix(format, 256, 512, 3)});
    for (const StepSize size : some_sizes()) {
      const std::vector<float> zeros(size.rows * size_t{256});
      EXPECT_EQ(rig.sublayer(
                    PlainStep(size.kind, size.rows).step, zeros, first, [&] { rig->activate(first, last); }, last),
                zeros)
          << name_of(format) << ", " << name_of(size);
    }
  }
}

TEST_P(Project, PackedWeightsStayWithinThreePercentOfTheFile) {
  for (const auto& formats : {block_formats(), trellis_formats()}) {
    for (const WeightFormat format : formats) {
      const Matrix matrix = {.type = format.type,
                             .outputs = 9216,
                             .inputs = 2560,
                             .half_bits = format.half_bits,
                             .codebook = format.codebook};
      EXPECT_LT(footprint(kind(), std::span(&matrix, 1)), matrix.byte_count() * 103 / 100) << name_of(format);
    }
  }
}

ON_EVERY_BACKEND(Project);

}  // namespace
}  // namespace pergola::testing
