#include <gmock/gmock.h>

#include <array>
#include <numeric>
#include <random>

#include "backend/harness.h"
#include "engine/draft/cost_curve.h"
#include "engine/draft/lookup.h"
#include "engine/draft/vocabulary.h"
#include "engine/support/test_engine.h"
#include "support/paths.h"

namespace pergola::testing {
namespace {

// A token may not share its remainder by 5 with the one before, in the stretches where the constraint is on.
class RemainderConstraint final : public TokenConstraint {
 public:
  bool fill_mask(std::span<uint32_t> mask) override {
    if (!is_on()) return false;
    std::ranges::fill(mask, 0);
    for (Token token = 0; token < std::ssize(mask) * 32; ++token)
      mask[token / 32] |= uint32_t{allows(token)} << token % 32;
    return true;
  }
  bool accept(Token token) override {
    if (is_on() && !allows(token)) return false;
    tokens_.push_back(token);
    return true;
  }
  void roll_back(int count) override { tokens_.resize(tokens_.size() - count); }

 private:
  bool is_on() const { return tokens_.size() / 8 % 2 == 1; }
  bool allows(Token token) const { return token % 5 != tokens_.back() % 5; }

  std::vector<Token> tokens_;
};

// A request with a random task, samplers and sink. The drafting, which must not matter, comes from `draft_seed`.
Pending start_random(TestEngine& engine, uint64_t seed, std::optional<uint64_t> draft_seed) {
  std::mt19937_64 random(seed);
  const auto one_in = [&](int count) { return random() % count == 0; };
  const std::array tasks = {std::string("Write some Python."), "Count to " + std::to_string(20 + seed % 20) + ".",
                            "Repeat: " + python_source(2, seed), "Rename self to item:\n" + python_source(1, seed)};
  // Some cross the end of a page.
  const std::string opening = one_in(4) ? turn("system", python_source(4, seed)) : "";
  Request request =
      engine.request(opening + question(tasks[random() % tasks.size()]), 30 + static_cast<int>(random() % 50));
  request.cache_prompt = false;
  request.ignore_eos = true;
  request.top_token_count = 2;
  SamplerSettings& sampler = request.sampler;
  sampler.seed = seed;
  sampler.temperature = std::array{0.0F, 0.6F, 1.0F, 1.6F}[random() % 4];
  if (one_in(2)) sampler.top_k = 20, sampler.top_p = 0.95F;
  if (one_in(4)) sampler.min_p = 0.05F;
  if (one_in(3)) sampler.presence_penalty = 1.5F, sampler.frequency_penalty = 0.1F;
  if (one_in(4)) sampler.repetition_penalty = 1.2F, sampler.repetition_window = 20;
  if (one_in(4)) sampler.dry_multiplier = 0.3F;
  if (one_in(4)) sampler.xtc_probability = 0.3F;
  if (one_in(3)) sampler.banned_strings = {"is none:\n        return", "self._", ", 12, 13", "raise valueerror(k"};

  const bool constrained = one_in(4);
  if (constrained) request.constraint = std::make_shared<RemainderConstraint>();
  const size_t meddling = one_in(2) ? 5 + random() % 20 : 1000;
  const std::vector<Token> forced = engine.tokenizer().encode(one_in(2) ? "\n\n" : python_source(1, seed));
  const auto action = one_in(2) ? Verdict::Action::replace : Verdict::Action::proceed;
  const Script script = [=](const Reply& reply, const OutputToken& token) {
    if (reply.tokens.size() == meddling && !token.forced && !constrained)
      return Verdict{.action = action, .forced = forced};
    return Verdict{.held = reply.tokens.size() > meddling ? token.token % 4 : 0};
  };

  if (draft_seed) {
    const uint64_t bits = random_bits(*draft_seed, seed);
    if (bits % 3 != 0) request.fixed_drafts = {static_cast<int>(bits / 3 % 6), static_cast<int>(bits / 18 % 17)};
  }
  return engine.start(request, script);
}

class SpeculationTest : public BackendTest {
 protected:
  // Alone and without drafts, against all at once with each kind of drafting.
  static void check_same_output(EngineOptions options, const std::string& model, uint64_t first_seed, int count,
                                std::initializer_list<Speculation> kinds) {
    std::vector<Reply> expected;
    options.speculation = Speculation::off;
    TestEngine plain(options, model);
    for (int index = 0; index < count; ++index) {
      expected.push_back(start_random(plain, first_seed + index, std::nullopt).reply.get());
      ASSERT_EQ(expected.back().reason, FinishReason::length) << expected.back().error;
      EXPECT_EQ(expected.back().timings.drafted_tokens, 0);
    }
    for (const Speculation speculation : kinds) {
      options.speculation = speculation;
      options.slot_count = speculation == Speculation::automatic ? 8 : 3;
      TestEngine engine(options, model);
      std::vector<Pending> started;
      for (int index = 0; index < count; ++index)
        started.push_back(start_random(engine, first_seed + index, static_cast<uint64_t>(speculation)));
      int rounds = 0;
      for (int index = 0; index < count; ++index) {
        const Reply reply = started[index].reply.get();
        EXPECT_EQ(reply.tokens, expected[index].tokens)
            << to_string(speculation) << " " << first_seed + index << reply.error;
        EXPECT_EQ(reply.log_probabilities, expected[index].log_probabilities)
            << to_string(speculation) << " " << first_seed + index;
        rounds += reply.timings.rounds;
      }
      const EngineStatus status = engine.settled_status();
      RecordProperty(to_string(speculation) + "-rounds", rounds);
      EXPECT_TRUE(speculation == Speculation::off || status.accepted_tokens > status.output_tokens / 10);
      EXPECT_EQ(status.cache.pages_free, engine.engine().plan().page_count);
    }
  }
};

TEST_P(SpeculationTest, NeverChangesATokenOrItsProbability) {
  check_same_output(small_options(kind()), tiny_model(), 0, 32,
                    {Speculation::off, Speculation::mtp, Speculation::lookup, Speculation::automatic});
}

TEST_P(SpeculationTest, NorWithQuantizedCacheSplitLayersAndFewerDraftTokens) {
  EngineOptions options = small_options(kind());
  options.kv_format = {6, 4};
  options.devices.push_back({.kind = kind()});
  options.draft_vocabulary_groups = 8;
  check_same_output(options, tiny_model(), 100, 12, {Speculation::automatic});
}

TEST_P(SpeculationTest, NorInAMixtureOfExperts) {
  SKIP_UNLESS_PRESENT(shared_path("fixtures/gguf/moe-IQ4_XS.gguf"));
  check_same_output(small_options(kind()), shared_path("fixtures/gguf/moe-IQ4_XS.gguf"), 200, 12,
                    {Speculation::automatic});
  EngineOptions offloaded = small_options(kind());
  offloaded.devices.push_back({.kind = DeviceKind::cpu});
  offloaded.cpu_expert_layers = 4;
  check_same_output(offloaded, shared_path("fixtures/gguf/moe-IQ4_XS.gguf"), 300, 8, {Speculation::automatic});
}

TEST_P(SpeculationTest, NorWithTensorParallelism) {
  EngineOptions options = sharded_options(kind());
  options.kv_format = {6, 4};
  check_same_output(options, tiny_model(), 400, 8, {Speculation::automatic});
  SKIP_UNLESS_PRESENT(shared_path("fixtures/moe-exl3-4.0-mul1"));
  check_same_output(options, shared_path("fixtures/moe-exl3-4.0-mul1"), 500, 6, {Speculation::automatic});
}

// A fault in the MTP layer's inputs or cache would only lower acceptance.
TEST_P(SpeculationTest, MtpDraftsAreAcceptedColdAndFromTheCache) {
  EngineOptions by_layers = small_options(kind(), Speculation::mtp);
  by_layers.devices.push_back({.kind = kind()});
  for (const EngineOptions& options :
       {small_options(kind(), Speculation::mtp), by_layers, sharded_options(kind(), Speculation::mtp)}) {
    TestEngine engine(options);
    Request request = engine.request(question("Repeat: " + python_source(1, 5)));
    request.fixed_drafts = {.mtp_depth = 3};
    const Reply cold = engine.run(request);
    const Reply cached = engine.run(request);
    EXPECT_GT(cold.timings.output_tokens, 2.5 * cold.timings.rounds);
    EXPECT_GT(cached.timings.cached_tokens, 0);
    EXPECT_EQ(cached.timings.accepted_tokens, cold.timings.accepted_tokens);
  }
}

TEST_P(SpeculationTest, LookupCopiesInLongStrides) {
  TestEngine engine(small_options(kind(), Speculation::lookup));
  Request request = engine.request(question("Repeat: " + python_source(2, 6)));
  request.fixed_drafts = {.rows = 16};
  const Timings timings = engine.run(request).timings;
  EXPECT_GT(timings.output_tokens, 6 * timings.rounds);
}

TEST_P(SpeculationTest, ATreeOfSixStepsBeatsTheLongestChainOnEdits) {
  const std::string model = shared_path("fixtures/gguf/dense-Q4_K_M.gguf");
  SKIP_UNLESS_PRESENT(model);
  TestEngine engine(small_options(kind()), model);
  const auto rounds = [&](FixedDrafts drafts) {
    int sum = 0;
    for (int seed = 50; seed < 56; ++seed) {
      Request request = engine.request(question("Rename raise to return:\n" + python_source(2, seed)));
      request.fixed_drafts = drafts;
      sum += engine.run(request).timings.rounds;
    }
    return sum;
  };
  EXPECT_LT(rounds({.mtp_depth = 6, .rows = 16}), rounds({.mtp_depth = 15}));
}

TEST_P(SpeculationTest, NarrowsToNothingWhenDraftsFail) {
  TestEngine engine(small_options(kind()), "synthetic:tiny:exl3-4.0");
  Request request = engine.request(std::vector<Token>{5, 6, 7}, 600);
  request.ignore_eos = true;
  // The penalty sees to it that nothing is repeated.
  request.sampler.presence_penalty = 100;
  EXPECT_LT(engine.run(request).timings.drafted_tokens, 200);
}

ON_EVERY_BACKEND(SpeculationTest);

TEST(Lookup, PrefersTheLongestEchoAndResumesAfterAnEdit) {
  std::vector<Token> tokens = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 50, 9, 60, 11, 70, 1, 2, 3, 4, 5, 6, 7, 8, 9};
  LookupIndex index(tokens, 100);
  const auto find = [&] { return index.find(tokens, static_cast<int>(tokens.size())); };
  EXPECT_EQ(tokens[find()[0].source], 10);
  EXPECT_EQ(tokens[find()[1].source], 60);
  tokens.push_back(99);
  EXPECT_EQ(tokens[find()[0].source], 11);
  EXPECT_EQ(tokens[index.follow(tokens, std::vector<Token>{11, 12})[0].source], 13);
  tokens.push_back(98);
  EXPECT_EQ(find()[0].strength, 0);
  tokens.push_back(11);
  EXPECT_EQ(tokens[find()[0].source], 12);
}

TEST(Lookup, RemembersAnEdit) {
  constexpr Token name = 7;
  for (const std::vector<Token>& written : {std::vector<Token>{80, 81}, {}, {name, 80}}) {
    std::vector<Token> tokens(40);
    std::iota(tokens.begin(), tokens.end(), 100);
    tokens[12] = tokens[30] = name;
    std::vector<Token> copy(tokens.begin(), tokens.begin() + 25);
    copy.insert(copy.erase(copy.begin() + 12), written.begin(), written.end());
    LookupIndex index(tokens, 100);
    for (const Token token : copy) {
      tokens.push_back(token);
      index.find(tokens, static_cast<int>(tokens.size()));
    }
    EXPECT_FALSE(index.rewrite_at(tokens, 29));
    const int kept = !written.empty() && written[0] == name ? 1 : 0;
    const Rewrite rewrite = index.rewrite_at(tokens, 30 + kept).value_or(Rewrite{.skipped = -1});
    EXPECT_EQ(rewrite.skipped, 1 - kept);
    EXPECT_TRUE(std::ranges::equal(rewrite.written, std::span(written).subspan(kept)));
  }
}

TEST(CostCurve, LearnsTheShapeThroughAChangingLevel) {
  CostCurve curve(0.01F, 0.1F);
  const auto truth = [](int rows) { return rows <= 8 ? 1.0 : 1.6 + 0.05 * (rows - 9); };
  for (int step = 0; step < 3000; ++step) {
    const int rows = 1 + static_cast<int>(random_bits(1, step) % 16);
    const double spike = random_bits(2, step) % 5 == 0 ? 4 : 1;
    curve.record_verification(rows, 1, 0.002 * (1 + step / 1500.0) * truth(rows) * spike);
  }
  for (const int rows : {4, 8, 9, 16}) EXPECT_NEAR(curve.verification(rows), truth(rows), 0.1 * truth(rows)) << rows;
  EXPECT_NEAR(curve.unit_seconds(), 0.006, 0.0006);
}

TEST(DraftVocabulary, FollowsTheTextAndKeepsItsSize) {
  DraftVocabulary vocabulary(248320, 512);
  vocabulary.note(std::vector<Token>{100000, 248046, 100001, -5});
  EXPECT_EQ(vocabulary.groups().size(), 512U);
  EXPECT_TRUE(std::ranges::is_sorted(vocabulary.groups()));
  for (const int group : {0, 100000 / 128, 248046 / 128})
    EXPECT_TRUE(std::ranges::binary_search(vocabulary.groups(), group));
}

}  // namespace
}  // namespace pergola::testing
