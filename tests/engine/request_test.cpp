#include <gmock/gmock.h>

#include <atomic>
#include <cmath>
#include <deque>
#include <map>
#include <numeric>

#include "backend/harness.h"
#include "core/error.h"
#include "core/strings.h"
#include "engine/sampling/sampler.h"
#include "engine/support/faulty_backend.h"
#include "engine/support/test_engine.h"
#include "model/support/references.h"
#include "support/paths.h"

namespace pergola::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

class RequestTest : public BackendTest {
 protected:
  static void check_chats(const std::string& model, const std::string& file, double least_margin,
                          EngineOptions options) {
    SKIP_UNLESS_PRESENT(expected_path(file));
    options.context = 8192;
    TestEngine engine(options, shared_path("fixtures/" + model));
    std::vector<std::pair<RecordedChat, Pending>> started;
    for (const RecordedChat& chat : recorded_chats(file)) {
      // Needles have a test of their own.
      if (chat.has_picture || chat.least_margin < least_margin || chat.prompt.size() > 1000) continue;
      started.emplace_back(chat, engine.start(engine.request(chat.prompt, -1)));
    }
    EXPECT_GT(started.size(), 8U);
    for (auto& [chat, pending] : started) {
      const Reply reply = pending.reply.get();
      EXPECT_EQ(reply.tokens, chat.reply) << model << " " << chat.name << ": " << engine.text(reply) << reply.error;
      EXPECT_EQ(reply.reason, FinishReason::stop_token);
    }
  }
};

TEST_P(RequestTest, GivesTheRecordedChats) {
  check_chats("dense-bf16", "dense-chats.jsonl", 0, small_options(kind()));
  check_chats("moe-bf16", "moe-chats.jsonl", 0, small_options(kind()));
}

TEST_P(RequestTest, GivesTheRecordedChatsWhenQuantizedAndSplit) {
  EngineOptions options = small_options(kind());
  options.kv_format = {6, 4};
  check_chats("gguf/dense-Q4_K_M.gguf", "dense-chats.jsonl", 4, options);
  options.devices.push_back({.kind = kind()});
  check_chats("dense-exl3-4.0-mul1", "dense-chats.jsonl", 4, options);
  options.devices.back().kind = DeviceKind::cpu;
  options.layer_shares = {1, 1};
  check_chats("moe-exl3-4.0-mul1", "moe-chats.jsonl", 4, options);
  options.layer_shares.clear();
  options.cpu_expert_layers = 3;
  check_chats("moe-exl3-4.0-mul1", "moe-chats.jsonl", 4, options);
}

TEST_P(RequestTest, GivesSmolLm2sRecordedChats) {
  SKIP_UNLESS_PRESENT(expected_path("smollm2-chats.jsonl"));
  if (smollm2_location().empty()) GTEST_SKIP() << "SmolLM2 has not been pulled";
  TestEngine engine(small_options(kind()), smollm2_location());
  std::vector<std::pair<RecordedChat, Pending>> started;
  for (const RecordedChat& chat : recorded_chats("smollm2-chats.jsonl")) {
    started.emplace_back(chat, engine.start(engine.request(chat.prompt, static_cast<int>(chat.reply.size()))));
  }
  for (auto& [chat, pending] : started) EXPECT_EQ(pending.reply.get().tokens, chat.reply);
  // Without recurrent state, the cache serves up to the very token.
  const std::vector<Token>& prompt = started.front().first.prompt;
  EXPECT_EQ(engine.run(engine.request(prompt, 1)).timings.prompt_tokens, 1);
}

TEST_P(RequestTest, FindsTheNeedleWithEveryCacheType) {
  // On a GPU the recorded needle, at 4,600 tokens, takes no time.
  const std::string prompt = question(python_source(4, 1) + "The secret code is 830417.\n" +
                                      python_source(on_gpu() ? 80 : 12, 2) + "What is the secret code?");
  for (const char* type : {"f16", "8", "7", "6", "6,4", "5", "4"}) {
    EngineOptions options = small_options(kind());
    options.context = 8192;
    options.kv_format = parse_kv_format(type);
    TestEngine engine(options);
    EXPECT_EQ(engine.text(engine.run(engine.request(prompt, 20))), "830417") << type;
  }
}

TEST_P(RequestTest, ObeysItsLimits) {
  EngineOptions options = small_options(kind());
  options.context = 300;
  TestEngine engine(options);
  for (const int limit : {0, 1, 7, -1, 100000}) {
    Request request = engine.request(question("Count to 40."), limit);
    request.ignore_eos = true;
    const Reply reply = engine.run(request);
    EXPECT_EQ(reply.reason, FinishReason::length) << reply.error;
    EXPECT_EQ(reply.tokens.size(), limit >= 0 && limit < 300 ? limit : 300 - request.prompt.size());
    EXPECT_EQ(reply.timings.output_tokens, reply.tokens.size());
    EXPECT_EQ(reply.timings.cached_tokens + reply.timings.prompt_tokens, request.prompt.size());
  }
  EXPECT_EQ(engine.run(engine.request(std::vector<Token>(299, 5))).tokens.size(), 1U);
}

TEST_P(RequestTest, RefusesMalformedRequestsByField) {
  TestEngine engine(small_options(kind()));
  const auto field_of = [&](const std::function<void(Request&)>& spoil) -> std::string {
    Request request = engine.request(question("Hello"));
    spoil(request);
    try {
      engine.run(request);
    } catch (const RequestError& error) {
      return error.field();
    }
    return "none";
  };
  EXPECT_EQ(field_of([](Request& request) { request.prompt.clear(); }), "prompt");
  EXPECT_EQ(field_of([](Request& request) { request.prompt.resize(2048); }), "prompt");
  EXPECT_EQ(field_of([](Request& request) { request.prompt[1] = 2047; }), "prompt");
  EXPECT_EQ(field_of([](Request& request) { request.sampler.temperature = NAN; }), "temperature");
  EXPECT_EQ(field_of([](Request& request) { request.sampler.logit_bias = {{-1, 1}}; }), "logit_bias");
  EXPECT_EQ(field_of([](Request& request) { request.sampler.logit_bias = {{1, NAN}}; }), "logit_bias");
  EXPECT_EQ(field_of([](Request& request) { request.top_token_count = 21; }), "top_logprobs");
  EXPECT_EQ(field_of([](Request& request) { request.boundaries.push_back({999}); }), "messages");
}

TEST_P(RequestTest, SinksCloseThinking) {
  TestEngine engine(small_options(kind()));
  const std::vector<Token> closing = engine.tokenizer().encode("\n</think>\n\n");
  const Request request = engine.request(turn("user", "Count to 5.") + "<|im_start|>assistant\n<think>\n");
  const Reply spent = engine.run(request, [&](const Reply& reply, const OutputToken&) {
    return Verdict{.forced = reply.tokens.size() == 2 ? closing : std::vector<Token>()};
  });
  EXPECT_TRUE(std::equal(closing.begin(), closing.end(), spent.tokens.begin() + 2)) << engine.text(spent);

  // A stop token is replaced, by more tokens than one step holds.
  const std::string more = " and then, after some thought, at last, " + python_source(1, 3);
  bool replaced = false;
  const Reply longer = engine.run(engine.request(question("Count to 5.")), [&](const Reply&, const OutputToken& token) {
    if (!token.is_stop || std::exchange(replaced, true)) return Verdict();
    return Verdict{.action = Verdict::Action::replace, .forced = engine.tokenizer().encode(more)};
  });
  EXPECT_THAT(engine.tokenizer().decode(longer.tokens), ::testing::StartsWith("1, 2, 3, 4, 5" + more));
  EXPECT_EQ(longer.timings.output_tokens, longer.tokens.size());
}

TEST_P(RequestTest, BannedStringsNeverAppear) {
  TestEngine engine(small_options(kind()));
  Request request = engine.request(question("Count to 20."));
  const std::string plain = engine.text(engine.run(request));
  // Only begun, a string changes nothing.
  request.sampler.banned_strings = {"7, 8, 10", "20 and"};
  EXPECT_EQ(engine.text(engine.run(request)), plain);
  for (const char* banned : {"7, 8, 9", "3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14"}) {
    request.sampler.banned_strings = {banned};
    const std::string text = engine.text(engine.run(request));
    EXPECT_THAT(text, ::testing::StartsWith("1, 2,"));
    EXPECT_THAT(text, Not(HasSubstr(banned)));
  }
  request = engine.request(question("Hello"));
  request.sampler.banned_strings = {"A TINY test"};
  EXPECT_THAT(lower_case(engine.text(engine.run(request))),
              ::testing::AllOf(HasSubstr("hello! i am"), Not(HasSubstr("a tiny test"))));
}

// Over seeds, picks must follow the model's own probabilities at the temperature.
TEST_P(RequestTest, SamplesTheRightDistribution) {
  TestEngine engine(small_options(kind()));
  constexpr int trials = 1500;
  constexpr float temperature = 1.3F;
  Request request = engine.request(question("Write some Python.") + "    return self.", 1);
  request.boundaries.clear();
  request.top_token_count = 8;
  std::map<Token, double> weights;
  double sum = 0;
  engine.run(request, [&](const Reply&, const OutputToken& token) {
    for (const ScoredToken& top : token.top) sum += weights[top.token] = std::exp(top.score / temperature);
    return Verdict();
  });

  request.sampler = {.temperature = temperature, .top_k = 8};
  std::vector<Pending> started;
  for (int trial = 0; trial < trials; ++trial) {
    request.sampler.seed = trial;
    started.push_back(engine.start(request));
  }
  std::map<Token, int> counts;
  for (Pending& pending : started) ++counts[pending.reply.get().tokens.at(0)];
  EXPECT_EQ(counts.size(), weights.size());
  double chi_square = 0;
  for (const auto& [token, weight] : weights) {
    const double expected = trials * weight / sum;
    EXPECT_GT(expected, 5);
    chi_square += std::pow(counts[token] - expected, 2) / expected;
  }
  EXPECT_LT(chi_square, 24.3);  // Seven degrees of freedom, at 0.001.
}

TEST_P(RequestTest, AShortPromptPassesALongOne) {
  TestEngine engine(small_options(kind()));
  Pending short_one;
  bool overtaken = false;
  engine
      .start(engine.request(question(python_source(35, 4)), 1), {},
             [&](const PromptProgress& progress) {
               if (progress.processed == 0) short_one = engine.start(engine.request(question("Hello"), 1));
               if (progress.processed < progress.total - 256)
                 overtaken = short_one.reply.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
             })
      .reply.get();
  EXPECT_TRUE(overtaken);
}

TEST_P(RequestTest, ASinkThatThrowsFailsItsRequestAlone) {
  TestEngine engine(small_options(kind()));
  Pending good = engine.start(engine.request(question("Count to 9.")));
  const Reply bad = engine.run(engine.request(question("Count to 8.")), [](const Reply& reply, const OutputToken&) {
    if (reply.tokens.size() == 4) fail("the sink broke");
    return Verdict();
  });
  EXPECT_EQ(bad.error, "the sink broke");
  EXPECT_EQ(engine.text(good.reply.get()), "1, 2, 3, 4, 5, 6, 7, 8, 9");
  EXPECT_EQ(engine.settled_status().failure, "");
}

TEST_P(RequestTest, AStalledDeviceFailsEveryRequestAndShows) {
  using enum SplitMode;
  for (const auto& [waits, mode] :
       {std::pair(0, layer), {1, layer}, {5, layer}, {12, layer}, {0, tensor}, {3, tensor}}) {
    std::atomic<int> waits_left = 1000000;
    EngineOptions options = small_options(kind());
    options.devices.push_back({.kind = kind()});
    options.split_mode = mode;
    options.slot_count = 2;
    options.make_backend = [&](const BackendOptions& backend) {
      return std::make_unique<FaultyBackend>(make_backend(backend), [&] {
        if (waits_left-- <= 0) throw DeviceError("the device missed its deadline");
      });
    };
    TestEngine engine(options);
    waits_left = waits;
    std::vector<Pending> started;
    for (int index = 0; index < 4; ++index) started.push_back(engine.start(engine.request(question("Count to 50."))));
    for (Pending& pending : started) EXPECT_THAT(pending.reply.get().error, HasSubstr("deadline"));
    EXPECT_THAT(engine.engine().status().failure, HasSubstr("deadline"));
    EXPECT_EQ(engine.run(engine.request(question("Hello"))).reason, FinishReason::failed);
  }
}

// The first stage can then start a chunk while the last still has the one before.
TEST_P(RequestTest, ASplitDoesNotWaitForItsLastStageBetweenChunks) {
  EngineOptions options = small_options(kind());
  options.devices.push_back({.kind = kind()});
  options.prefill_rows = 128;
  std::deque<std::atomic<int>> waits;
  options.make_backend = [&](const BackendOptions& backend) {
    return std::make_unique<FaultyBackend>(make_backend(backend), [count = &waits.emplace_back()] { ++*count; });
  };
  TestEngine engine(options);
  Request request = engine.request(std::vector<Token>(1100, 7), 1);
  request.cache_prompt = false;
  std::vector<std::pair<int, int>> counts;
  engine.start(request, {}, [&](const PromptProgress&) { counts.emplace_back(waits[0], waits[1]); }).reply.get();
  ASSERT_GT(counts.size(), 8U);
  EXPECT_EQ(counts[8].first - counts[0].first, 8);
  EXPECT_EQ(counts[8].second, counts[0].second);
}

TEST_P(RequestTest, ShuttingDownCancelsWhatIsLeft) {
  std::vector<Pending> started;
  {
    TestEngine engine(small_options(kind()));
    Request request = engine.request(question("Write some Python."), -1);
    request.ignore_eos = true;
    for (int index = 0; index < 12; ++index) started.push_back(engine.start(request));
  }
  for (Pending& pending : started) EXPECT_EQ(pending.reply.get().reason, FinishReason::cancelled);
}

ON_EVERY_BACKEND(RequestTest);

std::map<Token, std::pair<float, float>> adjustments_of(const Sampler& sampler) {
  std::vector<Adjustment> storage;
  const Draw draw = sampler.draw(storage);
  EXPECT_TRUE(std::ranges::is_sorted(draw.adjustments, {}, &Adjustment::token));
  std::map<Token, std::pair<float, float>> result;
  for (const Adjustment& entry : draw.adjustments) result[entry.token] = {entry.penalty, entry.bias};
  EXPECT_EQ(result.size(), draw.adjustments.size());
  return result;
}

TEST(Sampler, PresenceCountsOutputAndRepetitionCountsItsWindow) {
  const Request request{.sampler = {.presence_penalty = 1,
                                    .frequency_penalty = 0.25F,
                                    .repetition_penalty = 2,
                                    .repetition_window = 4,
                                    .logit_bias = {{7, 10}, {3, -1}}}};
  Sampler sampler(request, std::vector<Token>{1, 2, 4});
  for (const Token token : {7, 5, 7, 9, 9}) sampler.push(token);
  sampler.pop();
  sampler.pop();
  using Expected = std::map<Token, std::pair<float, float>>;
  EXPECT_EQ(adjustments_of(sampler), (Expected{{3, {1, -1}}, {4, {2, 0}}, {5, {2, -1.25F}}, {7, {2, 8.5F}}}));
}

TEST(Sampler, DryPenalisesTheLongestRepeatWithinBreakers) {
  const Request request{.sampler = {.dry_multiplier = 1, .dry_base = 2},
                        .token_text = [](Token token) { return std::string_view(token == 0 ? "a\n" : "a"); }};
  using Expected = std::map<Token, std::pair<float, float>>;
  // The end repeats 2 3 before 8 and 9, 1 2 3 before 9, and 3 before 7; the 0 cuts the repeat of 5 0 1 2 3.
  const Sampler sampler(request, std::vector<Token>{2, 3, 8, 5, 0, 1, 2, 3, 9, 2, 3, 9, 3, 7, 5, 0, 1, 2, 3});
  EXPECT_EQ(adjustments_of(sampler), (Expected{{8, {1, -1}}, {9, {1, -2}}}));
}

TEST(Sampler, KeepsBansWhenPenaltiesOverflow) {
  std::vector<Token> prompt(20000);
  std::iota(prompt.begin(), prompt.end(), 0);
  const Request request{
      .sampler = {.repetition_penalty = 2, .repetition_window = -1}, .stop_tokens = {30000}, .ignore_eos = true};
  const auto adjustments = adjustments_of(Sampler(request, prompt));
  EXPECT_EQ(adjustments.size(), max_adjustments);
  EXPECT_EQ(adjustments.at(30000).second, -INFINITY);
}

}  // namespace
}  // namespace pergola::testing
