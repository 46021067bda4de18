// The ops around the residual: normalize, keep, join, score and mix_experts.
#include <algorithm>

#include "backend/footprint.h"
#include "backend/oracles/experts.h"
#include "backend/weight_formats.h"

namespace pergola::testing {
namespace {

constexpr size_t hidden = 256;
constexpr double epsilon = 1e-6;
constexpr double plain_tolerance = 0.002;

template <typename Value>
std::vector<Value> slice(const std::vector<Value>& values, size_t first, size_t count) {
  return {values.data() + first, values.data() + first + count};
}

std::vector<double> sum_of(std::vector<double> one, const std::vector<double>& other) {
  std::ranges::transform(one, other, one.begin(), std::plus());
  return one;
}

class Residual : public BackendTest {};

TEST_P(Residual, NormalizeAndKeepAddTheLastProduct) {
  Rig rig(kind(), small_shape());
  const OwnedMatrix first = random_matrix({}, hidden, hidden, 1);
  const OwnedMatrix second = random_matrix({}, hidden, hidden, 2);
  const Projection& first_projection = rig.load({first});
  const Projection& second_projection = rig.load({second});
  const std::vector<float> weight = random_values(hidden, 3, 0.3F, 1);
  const float* device_weight = rig.upload(weight);

  for (const StepSize size : {StepSize{StepKind::decode, 1}, {StepKind::decode, 37}, {StepKind::prefill, 130}}) {
    SCOPED_TRACE(name_of(size));
    constexpr size_t first_cell = 3;
    const std::vector<float> embeddings = random_values(size.rows * hidden, 4);
    float* states = rig.upload(std::vector<float>((first_cell + size.rows + 1) * hidden));
    PlainStep plain(size.kind, size.rows);
    for (pergola::Run& run : plain.runs) run.state_target += first_cell;
    rig.run(plain.step, embeddings, [&] {
      rig->embed();
      rig->normalize(nullptr, device_weight, first_projection);
      rig->project(first_projection);
      rig->normalize(&first_projection, device_weight, second_projection);
      rig->project(second_projection);
      rig->keep(&second_projection, device_weight, states);
    });

    std::vector<double> residual = widen(embeddings);
    for (const Matrix& matrix : {first, second})
      residual = sum_of(residual, multiplied(matrix, normalized(residual, weight, epsilon)));
    const std::vector<float> cells = rig.download(states, (first_cell + size.rows + 1) * hidden);
    EXPECT_LT(worst_row_error(slice(cells, first_cell * hidden, residual.size()), normalized(residual, weight, epsilon),
                              hidden),
              plain_tolerance);
    EXPECT_EQ(slice(cells, 0, first_cell * hidden), std::vector<float>(first_cell * hidden));
    EXPECT_EQ(slice(cells, cells.size() - hidden, hidden), std::vector<float>(hidden));
  }
}

// Real models have a few channels thousands of times the size of the rest.
TEST_P(Residual, MassiveActivationsDoNotOverflow) {
  Rig rig(kind(), small_shape());
  std::vector<float> weight(hidden, 1);
  weight[77] = 5000;
  const float* device_weight = rig.upload(weight);
  const std::vector<float> embeddings(3 * hidden, 1);
  for (const WeightFormat format : {mul1_4, mcg_3, {TensorType::q8_0}, {TensorType::bf16}}) {
    const OwnedMatrix matrix = random_matrix(format, hidden, hidden, 1);
    const Projection& projection = rig.load({matrix});
    const auto added = rig.added_by(PlainStep(StepKind::decode, 3).step, embeddings, [&] {
      rig->embed();
      rig->normalize(nullptr, device_weight, projection);
      rig->project(projection);
      rig->emit(&projection);
    });
    EXPECT_LT(relative_error(added, multiplied(matrix, normalized(widen(embeddings), weight, epsilon))),
              product_tolerance(kind(), format, StepKind::decode))
        << name_of(format);
  }
}

TEST_P(Residual, JoinNormsTheEmbeddingAndTheSourceCell) {
  constexpr int cell_count = 23;
  Rig rig(kind(), small_shape());
  const std::vector<float> cells = random_values(cell_count * hidden, 1, 3);
  const std::vector<float> embedding_weight = random_values(hidden, 2, 0.1F, 1);
  const std::vector<float> state_weight = random_values(hidden, 3, 0.1F, -1);
  const std::array device = {rig.upload(embedding_weight), rig.upload(cells), rig.upload(state_weight)};

  for (const WeightFormat format : {mul1_4, {TensorType::q8_0}, {TensorType::bf16}}) {
    const OwnedMatrix matrix = random_matrix(format, hidden, 2 * hidden, 4);
    const Projection& projection = rig.load({matrix});
    for (const StepSize size : {StepSize{StepKind::decode, 1}, {StepKind::decode, 18}, {StepKind::prefill, 90}}) {
      const std::vector<float> embeddings = random_values(size.rows * hidden, 5, 0.02F);
      PlainStep plain(size.kind, size.rows);
      std::vector<double> joined;
      for (int row = 0; row < size.rows; ++row) {
        const int source = (7 * row + 2) % cell_count;
        plain.rows[row].state_source = source;
        for (const auto& half : {normalized(widen(slice(embeddings, row * hidden, hidden)), embedding_weight, epsilon),
                                 normalized(widen(slice(cells, source * hidden, hidden)), state_weight, epsilon)}) {
          joined.insert(joined.end(), half.begin(), half.end());
        }
      }
      rig.run(plain.step, embeddings, [&] {
        rig->embed();
        rig->join(device[0], device[1], device[2], projection);
        rig->project(projection);
        rig->emit(&projection);
      });
      EXPECT_LT(worst_row_error(rig->emitted(), multiplied(matrix, joined), hidden),
                product_tolerance(kind(), format, size.kind))
          << name_of(format) << ", " << name_of(size);
    }
  }
}

TEST_P(Residual, ScoreReadsTheOutputCells) {
  constexpr int cell_count = 70;
  Rig rig(kind(), small_shape());
  const size_t vocabulary = rig.shape().config.vocabulary_size;
  const std::vector<float> cells = random_values(cell_count * hidden, 1);
  const float* states = rig.upload(cells);

  for (const WeightFormat format :
       {WeightFormat{TensorType::exl3, 12}, mcg_3, {TensorType::q6_k}, {TensorType::bf16}}) {
    const OwnedMatrix matrix = random_matrix(format, static_cast<int>(vocabulary), hidden, 2);
    const Projection& head = rig.load({matrix});
    const std::vector<double> all_logits = multiplied(matrix, widen(cells));
    std::vector<float> first_alone;
    for (const int count : {1, 5, 17, 64}) {
      SCOPED_TRACE(name_of(format) + ", outputs: " + std::to_string(count));
      std::vector<int32_t> outputs;
      std::vector<double> expected;
      for (int output = 0; output < count; ++output) {
        outputs.push_back((11 * output + 3) % cell_count);
        const std::vector<double> row = slice(all_logits, outputs.back() * vocabulary, vocabulary);
        expected.insert(expected.end(), row.begin(), row.end());
      }
      rig.run({.outputs = outputs}, {}, [&] { rig->score(states, head); });
      std::vector<float> logits(expected.size());
      rig->read_logits(logits);
      EXPECT_LT(worst_row_error(logits, expected, vocabulary), product_tolerance(kind(), format, StepKind::decode));
      if (count == 1) first_alone = logits;
      EXPECT_TRUE(slice(logits, 0, vocabulary) == first_alone) << "it depends on company";
    }
  }
}

TEST_P(Residual, VocabularyGroupsGiveTheSameLogitsAndNoOthers) {
  Rig rig(kind(), small_shape());
  const size_t vocabulary = rig.shape().config.vocabulary_size;
  const float* states = rig.upload(random_values(3 * hidden, 1));
  const std::vector<int32_t> outputs = {2, 0, 1};
  const std::vector<int32_t> groups = {1, 2, 7, 15};
  for (const WeightFormat format : {WeightFormat{TensorType::exl3, 12}, {TensorType::q6_k}, {TensorType::bf16}}) {
    SCOPED_TRACE(name_of(format));
    const Projection& head = rig.load({random_matrix(format, static_cast<int>(vocabulary), hidden, 2)});
    rig.run({.outputs = outputs, .vocabulary_groups = groups}, {}, [&] { rig->score(states, head); });
    const auto sampled = rig->sample(std::vector<Draw>(outputs.size()));
    const std::vector<Pick> picks(sampled.begin(), sampled.end());
    rig.run({.outputs = outputs}, {}, [&] { rig->score(states, head); });
    std::vector<float> logits(outputs.size() * vocabulary);
    rig->read_logits(logits);

    for (size_t output = 0; output < outputs.size(); ++output) {
      std::vector<std::pair<float, Token>> allowed;
      for (Token token = 0; token < rig.shape().token_count; ++token) {
        if (std::ranges::count(groups, token / 128) > 0)
          allowed.emplace_back(logits[output * vocabulary + token], token);
      }
      std::ranges::sort(allowed, std::greater());
      for (int rank = 0; rank < ranked_token_count; ++rank) {
        EXPECT_EQ(picks[output].ranked[rank].token, allowed[rank].second);
        EXPECT_NEAR(picks[output].ranked[rank].score, allowed[rank].first, 1e-4);
      }
    }
  }
}

ON_EVERY_BACKEND(Residual);

class MixExperts : public BackendTest {
 protected:
  static void expect_mixture(int hidden_size, ExpertConfig config, ExpertFormats formats) {
    SCOPED_TRACE(name_of(formats.routed_in));
    constexpr int distinct_rows = 19;
    WorkspaceShape shape = small_shape();
    shape.config.hidden_size = hidden_size;
    shape.config.feed_forward_size = 0;
    shape.config.experts = config;
    Rig rig(kind(), shape);
    const RandomExperts source(shape.config, formats, 1);
    const size_t before = rig->allocated_bytes();
    const std::unique_ptr<Experts> experts = rig->load(source.matrices());
    EXPECT_EQ(rig->allocated_bytes() - before, footprint(kind(), source.matrices()));

    const std::vector<float> weight = random_values(hidden_size, 2, 0.1F, 1);
    const float* device_weight = rig.upload(weight);
    const std::vector<float> rows = source.decisive_rows(distinct_rows, weight, 3);
    const std::vector<double> expected = source.mixture(normalized(widen(rows), weight, epsilon));
    const auto outcome = [&](StepSize size) {
      return rig.added_by(PlainStep(size.kind, size.rows).step,
                          repeated(rows, static_cast<size_t>(size.rows) * hidden_size), [&] {
                            rig->embed();
                            rig->normalize(nullptr, device_weight, experts->router());
                            rig->project(experts->router());
                            rig->mix_experts(device_weight, *experts);
                            rig->emit(nullptr);
                          });
    };
    const std::vector<float> together = outcome({StepKind::decode, distinct_rows});
    for (const StepSize size : {StepSize{StepKind::decode, 1},
                                {StepKind::decode, 5},
                                {StepKind::decode, 16},
                                {StepKind::decode, 64},
                                {StepKind::prefill, 5},
                                {StepKind::prefill, 17},
                                {StepKind::prefill, 603}}) {
      SCOPED_TRACE(name_of(size));
      const std::vector<float> actual = outcome(size);
      EXPECT_LT(worst_row_error(actual, repeated(expected, actual.size()), hidden_size),
                feed_forward_error_growth * product_tolerance(kind(), formats.routed_in, size.kind));
      EXPECT_TRUE(size.kind == StepKind::prefill || actual == repeated(together, actual.size()))
          << "it depends on company";
    }
  }
};

TEST_P(MixExperts, FewExpertsOfEachKindOfFormat) {
  const ExpertConfig config = {.count = 8, .chosen = 2, .width = 256, .shared_width = 256};
  expect_mixture(256, config, {{TensorType::bf16}, {TensorType::bf16}, {TensorType::bf16}});
  expect_mixture(256, config, {mul1_4, {TensorType::exl3, 7}, {TensorType::exl3, 12}});
  expect_mixture(256, config, {mcg_3, mcg_3, mcg_3});
  expect_mixture(256, config, {{TensorType::q4_k}, {TensorType::q5_k}, {TensorType::q8_0}});
  expect_mixture(256, config, {{TensorType::iq3_s}, {TensorType::iq4_xs}, {TensorType::q6_k}});
}

TEST_P(MixExperts, WiderSharedExpert) {
  expect_mixture(512, {.count = 12, .chosen = 4, .width = 256, .shared_width = 512}, {mul1_4, mul1_4, mul1_4});
}

TEST_P(MixExperts, RealNumberOfExperts) {
  expect_mixture(256, {.count = 256, .chosen = 8, .width = 256, .shared_width = 256},
                 {{TensorType::q4_k}, {TensorType::q6_k}, {TensorType::q8_0}});
}

ON_EVERY_BACKEND(MixExperts);

}  // namespace
}  // namespace pergola::testing
