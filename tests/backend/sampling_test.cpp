#include "backend/oracles/sampling.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <random>

#include "backend/harness.h"

namespace pergola::testing {
namespace {

constexpr int hidden_size = 128;
constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr WeightFormat rotated = {.type = TensorType::exl3, .half_bits = 8};

// An output head on a back end. Its last tokens are padding.
class Head {
 public:
  Head(DeviceKind kind, const Matrix& matrix, int vocabulary_size)
      : rig_(kind, shape_with(vocabulary_size)), head_(rig_.load({matrix})) {}
  Head(DeviceKind kind, int vocabulary_size, WeightFormat format = {})
      : Head(kind, random_matrix(format, vocabulary_size, hidden_size, 1), vocabulary_size) {}

  int token_count() const { return rig_.shape().token_count; }

  // Logits are about as large as `state`.
  void set_state(std::span<const float> state) {
    state_ = rig_.upload(state);
    score(1, {});
    logits_.resize(rig_.shape().config.vocabulary_size);
    rig_->read_logits(logits_);
    logits_.resize(token_count());
  }
  std::span<const float> logits() const { return logits_; }

  std::vector<Pick> sample(std::span<const Draw> draws, std::span<const int32_t> groups = {}) {
    score(draws.size(), groups);
    const std::span<const Pick> picks = rig_->sample(draws);
    return {picks.begin(), picks.end()};
  }

  void expect_the_oracles_picks(std::span<const Draw> draws, std::span<const int32_t> groups = {}) {
    const std::vector<Pick> picks = sample(draws, groups);
    ASSERT_EQ(picks.size(), draws.size());
    for (size_t i = 0; i < draws.size(); ++i) {
      SCOPED_TRACE("draw " + std::to_string(i));
      const Pick expected = expected_pick(logits_, draws[i], groups);
      expect_alike(picks[i].ranked, expected.ranked);
      if (draws[i].top_token_count < 0) continue;
      EXPECT_NEAR(picks[i].log_probability, expected.log_probability, 1e-4);
      expect_alike(picks[i].top, expected.top);
    }
  }

 private:
  static WorkspaceShape shape_with(int vocabulary_size) {
    WorkspaceShape shape = small_shape();
    shape.config.hidden_size = hidden_size;
    shape.config.vocabulary_size = vocabulary_size;
    shape.token_count = vocabulary_size - 243;
    return shape;
  }

  static void expect_alike(std::span<const ScoredToken> actual, std::span<const ScoredToken> expected) {
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_EQ(actual[i].token, expected[i].token) << "rank " << i;
      if (expected[i].token < 0) continue;
      EXPECT_NEAR(actual[i].score, expected[i].score, 1e-4 + 1e-6 * std::abs(expected[i].score)) << "rank " << i;
    }
  }

  void score(size_t count, std::span<const int32_t> groups) {
    const std::vector<int32_t> cells(count);
    rig_.run({.outputs = cells, .vocabulary_groups = groups}, {}, [&] { rig_->score(state_, head_); });
  }

  Rig rig_;
  const Projection& head_;
  const float* state_ = nullptr;
  std::vector<float> logits_;
};

// Each cut alone and with others, with short and long lists of candidates.
std::vector<Draw> every_kind_of_draw(uint64_t seed) {
  std::vector<Draw> draws = {
      {},
      {.top_k = 2, .top_p = 0.1F, .top_token_count = max_top_tokens},
      {.temperature = 1, .top_k = 20, .top_p = 0.95F},
      {.temperature = 0.7F, .top_k = 20, .top_p = 0.43F, .top_token_count = 5},
      {.temperature = 1, .top_k = 1},
      {.temperature = 1, .top_k = 3, .top_token_count = 0},
      {.temperature = 2, .top_k = 64},
      {.temperature = 2, .top_k = 65, .top_p = 0.9F},
      {.temperature = 5, .top_k = 1000},
      {.temperature = 1, .top_k = 1 << 30},
      {.temperature = 1, .top_token_count = 3},
      {.temperature = 1, .top_p = 0.9F},
      {.temperature = 0.6F, .top_p = 0.3F},
      {.temperature = 1, .top_p = 0},
      {.temperature = 1, .top_k = 20, .top_p = 0},
      {.temperature = 1.5F, .min_p = 0.1F},
      {.temperature = 1, .top_k = 40, .min_p = 0.3F},
      {.temperature = 1, .min_p = 1},
      {.temperature = 1, .top_k = 12, .top_p = 0.9F, .min_p = 0.02F, .xtc_threshold = 0.07F},
      {.temperature = 1, .top_p = 0.9F, .min_p = 0.1F, .xtc_threshold = 0.02F},
      {.temperature = 1, .top_k = 20, .xtc_threshold = 1},
      {.temperature = 0.01F, .top_p = 0.95F},
  };
  int position = 0;
  for (Draw& draw : draws) {
    draw.seed = seed;
    draw.position = position++;
  }
  return draws;
}

std::vector<Adjustment> random_adjustments(int token_count, int count, std::mt19937& random) {
  std::vector<Adjustment> list;
  for (Token token = 0; token < token_count; ++token) {
    if (static_cast<int>(random() % (token_count - token)) >= count - std::ssize(list)) continue;
    const float bias = random() % 4 == 0 ? -infinity : static_cast<float>(random() % 100) / 10 - 5;
    list.push_back({.token = token, .penalty = random() % 2 == 0 ? 1 : 1.3F, .bias = bias});
  }
  return list;
}

// Gives the draws masks and adjustments, alone and together, and checks their picks.
void expect_ruled_picks(Head& head, std::span<const int32_t> groups = {}) {
  std::mt19937 random(head.token_count());
  std::vector<uint32_t> dense(divide_up(head.token_count(), 32));
  std::ranges::generate(dense, random);
  std::vector<uint32_t> sparse(dense.size());
  for (int i = 0; i < 30; ++i) sparse[random() % sparse.size()] |= 1U << random() % 32;
  const std::vector<Adjustment> few = random_adjustments(head.token_count(), 300, random);
  const std::vector<Adjustment> most = random_adjustments(head.token_count(), max_adjustments, random);
  std::vector<Draw> draws = every_kind_of_draw(7);
  for (size_t i = 0; i < draws.size(); ++i) {
    if (i % 3 != 0) draws[i].mask = i % 3 == 1 ? dense : sparse;
    if (i % 4 != 1) draws[i].adjustments = i % 4 == 3 ? few : most;
  }
  head.expect_the_oracles_picks(draws, groups);
}

class Sampling : public BackendTest {};

TEST_P(Sampling, EveryKindOfDrawMatchesTheOracle) {
  Head head(kind(), 2048);
  for (const int deviation : {1, 3, 8}) {
    head.set_state(random_values(hidden_size, deviation, static_cast<float>(deviation)));
    for (uint64_t seed = 0; seed < 8; ++seed) head.expect_the_oracles_picks(every_kind_of_draw(seed << 40 | seed));
    expect_ruled_picks(head);
  }
}

TEST_P(Sampling, TheWholeVocabularyAndItsGroupsMatchTheOracle) {
  Head head(kind(), 248320, rotated);
  head.set_state(random_values(hidden_size, 1, 3));
  head.expect_the_oracles_picks(every_kind_of_draw(1));
  expect_ruled_picks(head);
  std::vector<int32_t> groups(200);
  std::iota(groups.begin(), groups.end(), 0);
  for (int group = 203; group < 1930; group += 31) groups.push_back(group);
  groups.insert(groups.end(), {1938, 1939});
  head.expect_the_oracles_picks(every_kind_of_draw(2), groups);
  expect_ruled_picks(head, groups);
}

TEST_P(Sampling, TiesGoToTheLowestToken) {
  // Only seven different logits.
  constexpr size_t vocabulary_size = 8192;
  std::vector<float> weights(vocabulary_size * hidden_size);
  for (size_t token = 0; token < vocabulary_size; ++token) {
    weights[token * hidden_size] = static_cast<float>(token * 3 % 7) - 3;
  }
  Head head(kind(), matrix_of(weights, vocabulary_size, hidden_size), vocabulary_size);
  for (const float state : {1.0F, 0.0F}) {
    head.set_state(std::vector<float>(hidden_size, state));
    head.expect_the_oracles_picks(every_kind_of_draw(3));
  }
}

TEST_P(Sampling, OnlyAllowedTokensAreRanked) {
  Head head(kind(), 2048);
  head.set_state(random_values(hidden_size, 1));
  std::vector<uint32_t> mask(2048 / 32);
  mask.back() = ~0U;  // Padding.
  const std::array<Adjustment, 1> ban = {{{.token = 33, .bias = -infinity}}};
  std::vector<Draw> draws = every_kind_of_draw(1);
  for (Draw& draw : draws) {
    draw.mask = mask;
    draw.adjustments = ban;
  }
  mask[1] = 0b110;
  for (const Pick& pick : head.sample(draws)) {
    EXPECT_EQ(pick.token(), 34);
    EXPECT_EQ(pick.ranked[1].token, -1);
  }
  mask[1] = 0b010;
  for (const Pick& pick : head.sample(draws)) EXPECT_EQ(pick.token(), -1);
}

TEST_P(Sampling, BrokenLogitsStillGiveAToken) {
  Head head(kind(), 2048);
  for (const float broken : {std::numeric_limits<float>::quiet_NaN(), infinity, 1e38F}) {
    std::vector<float> state = random_values(hidden_size, 1);
    state[3] = broken;
    head.set_state(state);
    for (const Pick& pick : head.sample(every_kind_of_draw(1))) {
      EXPECT_GE(pick.token(), 0);
      for (const ScoredToken& entry : pick.ranked) EXPECT_LT(entry.token, head.token_count());
      for (const ScoredToken& entry : pick.top) EXPECT_LT(entry.token, head.token_count());
    }
  }
}

TEST_P(Sampling, ADrawIsTheSameInAnyCompany) {
  Head head(kind(), 8192);
  head.set_state(random_values(hidden_size, 1, 2));
  const std::vector<Draw> draws = every_kind_of_draw(5);
  const std::vector<Pick> together = head.sample(draws);
  for (size_t i = 0; i < draws.size(); ++i) {
    const Pick alone = head.sample({&draws[i], 1}).front();
    for (int rank = 0; rank < ranked_token_count; ++rank) {
      EXPECT_EQ(alone.ranked.at(rank).token, together[i].ranked.at(rank).token) << "draw " << i;
      EXPECT_EQ(alone.ranked.at(rank).score, together[i].ranked.at(rank).score) << "draw " << i;
    }
  }
}

TEST_P(Sampling, PicksFollowTheSoftmax) {
  Head head(kind(), 512);
  head.set_state(random_values(hidden_size, 4, 1.5F));
  constexpr int draw_count = 100 * max_decode_rows;
  for (const Draw& kind_of_draw :
       {Draw{.temperature = 1, .top_k = 20, .top_p = 0.95F}, Draw{.temperature = 0.8F, .min_p = 0.03F}}) {
    std::map<Token, int> counts;
    std::vector<Draw> draws(max_decode_rows, kind_of_draw);
    for (int i = 0; i < draw_count; ++i) {
      // Users' seeds are small and close together, as positions are.
      draws[i % max_decode_rows].seed = i % 80;
      draws[i % max_decode_rows].position = i / 80;
      if ((i + 1) % max_decode_rows != 0) continue;
      for (const Pick& pick : head.sample(draws)) ++counts[pick.token()];
    }
    const std::vector<Candidate> tokens = survivors(head.logits(), kind_of_draw);
    ASSERT_GE(tokens.size(), 8);
    double mass = 0;
    for (const Candidate& token : tokens) mass += std::exp(token.logit);
    double chi_squared = 0;
    for (const Candidate& token : tokens) {
      const double expected = draw_count * std::exp(token.logit) / mass;
      chi_squared += std::pow(counts[token.token] - expected, 2) / expected;
    }
    EXPECT_EQ(counts.size(), tokens.size()) << "a token that was cut has been picked";
    const auto freedom = static_cast<double>(tokens.size() - 1);
    EXPECT_LT(chi_squared, freedom + 4 * std::sqrt(2 * freedom));
  }
}

ON_EVERY_BACKEND(Sampling);

}  // namespace
}  // namespace pergola::testing
