#include <gmock/gmock.h>

#include <cstdlib>
#include <deque>
#include <fstream>
#include <random>

#include "backend/harness.h"
#include "core/error.h"
#include "core/scratch_folder.h"
#include "engine/support/test_engine.h"
#include "support/paths.h"

namespace pergola::testing {
namespace {

namespace fs = std::filesystem;

// A snapshot of the tiny model is 1.6 MiB, and a page 1.5 MiB.
constexpr size_t mebibyte = size_t{1} << 20;
const std::string answer_start = "<|im_start|>assistant\n<think>\n\n</think>\n\n";

// Prefill and decode steps round differently, so two replies may part at a near-tie.
void expect_alike(const Reply& reply, const Reply& uncached) {
  ASSERT_NE(reply.reason, FinishReason::failed) << reply.error;
  for (size_t index = 0; index < std::min(reply.tokens.size(), uncached.tokens.size()); ++index) {
    ASSERT_NEAR(reply.log_probabilities[index], uncached.log_probabilities[index], 0.25) << index;
    if (reply.tokens[index] == uncached.tokens[index]) continue;
    EXPECT_LT(uncached.margins[index], 0.25) << index;
    return;
  }
}

class CacheTest : public BackendTest {
 protected:
  // Also checks the reply against one without the cache.
  static Reply ask(TestEngine& engine, Request request, const Script& script = {}) {
    request.top_token_count = 2;
    const Reply reply = engine.run(request, script);
    request.cache_prompt = false;
    const Reply uncached = engine.run(request, script);
    EXPECT_EQ(uncached.timings.cached_tokens, 0);
    expect_alike(reply, uncached);
    return reply;
  }
  static Reply ask(TestEngine& engine, const std::string& prompt) { return ask(engine, engine.request(prompt, 40)); }
  static int count(TestEngine& engine, const std::string& text) {
    return static_cast<int>(engine.tokenizer().encode(text).size());
  }

  static std::string secret(int code, int functions) {
    return python_source(1, code) + "The secret code is " + std::to_string(code) + ".\n" +
           python_source(functions, code + 1);
  }
};

TEST_P(CacheTest, ANextTurnComputesOnlyWhatIsNew) {
  TestEngine engine(small_options(kind()));
  Request request = engine.request(turn("system", python_source(5, 1)) + question("Count to 12."));
  // Drafts run past the end of the reply.
  request.fixed_drafts = {4, 16};
  const Reply first = ask(engine, request);
  ASSERT_EQ(first.reason, FinishReason::stop_token);

  std::vector<Token> history = request.prompt;
  history.insert(history.end(), first.tokens.begin(), first.tokens.end());
  const auto kept = history.size() - 1;
  for (const Token token : engine.tokenizer().encode("\n" + question("Hello"))) history.push_back(token);
  EXPECT_EQ(ask(engine, engine.request(history, 20)).timings.cached_tokens, kept);
}

TEST_P(CacheTest, TheStateEndsBeforeAStopString) {
  TestEngine engine(small_options(kind()));
  Request request = engine.request(question("Count to 30."));
  request.fixed_drafts = {4, 16};
  const Reply first = engine.run(request, [](const Reply& reply, const OutputToken&) {
    const int size = static_cast<int>(reply.tokens.size());
    return Verdict{.action = size == 23 ? Verdict::Action::stop : Verdict::Action::proceed,
                   .held = std::max(size - 20, 0)};
  });
  ASSERT_EQ(first.tokens.size(), 23U);
  request.prompt.insert(request.prompt.end(), first.tokens.begin(), first.tokens.end() - 3);
  request.prompt.push_back(request.stop_tokens.front());
  EXPECT_EQ(ask(engine, request).timings.prompt_tokens, 1);
}

TEST_P(CacheTest, RegeneratingEditingAndDroppedThinkingResumeAtBoundaries) {
  TestEngine engine(small_options(kind()));
  const std::string system = turn("system", python_source(6, 2));
  const std::string opening = system + turn("user", "Repeat: " + python_source(1, 3));
  EXPECT_EQ(ask(engine, opening + "<|im_start|>assistant\n<think>\n").timings.cached_tokens, 0);
  EXPECT_EQ(ask(engine, opening + "<|im_start|>assistant\n<think>\n").timings.cached_tokens, count(engine, opening));

  const std::string history = opening + turn("assistant", python_source(1, 3));
  EXPECT_EQ(ask(engine, history + question("Count to 7.")).timings.cached_tokens, count(engine, opening));
  EXPECT_EQ(ask(engine, history + question("Hello")).timings.cached_tokens, count(engine, history));
  EXPECT_EQ(ask(engine, system + question("Count to 9.")).timings.cached_tokens, count(engine, system));
}

TEST_P(CacheTest, LaterConversationsResumeAtTheBranch) {
  TestEngine engine(small_options(kind()));
  const std::string shared = "<|im_start|>user\n" + secret(271828, 6);
  const auto cached = [&](const std::string& ending) {
    return ask(engine, shared + ending + "<|im_end|>\n" + answer_start).timings.cached_tokens;
  };
  cached("import os\n" + python_source(1, 1));
  cached("class Path:\n" + python_source(1, 2));
  EXPECT_NEAR(cached("What is the secret code?"), count(engine, shared), 1);
}

TEST_P(CacheTest, ARawPromptSentAgainComputesNothing) {
  TestEngine engine(small_options(kind()));
  const Reply first = ask(engine, python_source(3, 4));
  const Reply again = ask(engine, python_source(3, 4));
  EXPECT_EQ(again.timings.prompt_tokens, 0);
  EXPECT_EQ(again.log_probabilities, first.log_probabilities);
}

TEST_P(CacheTest, RequestsThatArriveTogetherReadTheirOpeningOnce) {
  TestEngine engine(small_options(kind()));
  const std::string system = turn("system", python_source(12, 5));
  std::vector<Pending> started;
  for (const char* task : {"Hello", "Count to 3.", "Count to 4."})
    started.push_back(engine.start(engine.request(system + question(task), 4)));
  int computed = 0;
  for (Pending& pending : started) computed += pending.reply.get().timings.prompt_tokens;
  EXPECT_LT(computed, count(engine, system) + 100);
}

TEST_P(CacheTest, AConversationOutlivesSideRequestsInHostMemory) {
  EngineOptions options = small_options(kind());
  options.context = 1024;
  options.host_cache_bytes = 24 * mebibyte;
  TestEngine engine(options);
  const std::string opening = turn("user", secret(314159, 14) + "What is the secret code?");
  engine.run(engine.request(opening + answer_start));
  for (int side = 0; side < 8; ++side) engine.run(engine.request(question(python_source(side % 3 + 1, side)), 4));
  EXPECT_GT(engine.settled_status().cache.host_bytes, 0U);
  const Reply resumed = ask(engine, opening + answer_start);
  EXPECT_EQ(resumed.timings.cached_tokens, count(engine, opening));
  EXPECT_EQ(engine.text(resumed), "314159");
}

TEST_P(CacheTest, ACancelledPromptKeepsItsProgress) {
  TestEngine engine(small_options(kind()));
  const Request request = engine.request(question(secret(161803, 24) + "What is the secret code?"));
  const Reply cancelled = engine
                              .start(request, {},
                                     [&](const PromptProgress& progress) {
                                       if (progress.processed == 512) engine.engine().cancel(1);
                                     })
                              .reply.get();
  EXPECT_EQ(cancelled.reason, FinishReason::cancelled);
  EXPECT_EQ(cancelled.timings.prompt_tokens, 512);
  const Reply retried = engine.run(request);
  EXPECT_EQ(retried.timings.cached_tokens, 512);
  EXPECT_EQ(engine.text(retried), "161803");
}

TEST_P(CacheTest, RequestsThatOutgrowThePoolTakeTurnsAndKeepTheirText) {
  EngineOptions options = small_options(kind());
  options.context = 1024;
  const auto start = [](TestEngine& engine, int seed) {
    Request request = engine.request(question(python_source(3, seed)), 380);
    request.sampler = {.temperature = 1, .seed = static_cast<uint64_t>(seed)};
    request.ignore_eos = true;
    request.cache_prompt = seed != 1;
    return engine.start(request);
  };
  TestEngine alone(options);
  TestEngine crowded(options);
  std::vector<Pending> started;
  for (int seed = 0; seed < 3; ++seed) started.push_back(start(crowded, seed));
  for (int seed = 0; seed < 3; ++seed)
    EXPECT_EQ(started[seed].reply.get().tokens, start(alone, seed).reply.get().tokens) << seed;
  EXPECT_GT(crowded.settled_status().suspensions, 0U);
}

// Conversations branch, are cancelled, evict each other and resume, in a pool and a host limit that are far too small.
void check_random_traffic(EngineOptions options, size_t host_limit, const std::string& model = tiny_model()) {
  const char* soak = std::getenv("PERGOLA_SOAK_REQUESTS");
  const int requests = soak != nullptr ? std::atoi(soak) : 40;
  EngineOptions plain = small_options(options.devices.front().kind, Speculation::off);
  plain.kv_format = options.kv_format;
  TestEngine reference(plain, model);
  options.context = 1024;
  options.slot_count = 3;
  options.prefill_rows = 128;
  options.host_cache_bytes = host_limit;
  TestEngine engine(options, model);

  std::mt19937_64 random(host_limit);
  std::vector<std::vector<Token>> histories = {{}};
  std::deque<std::pair<Request, Pending>> started;
  const auto finish_oldest = [&] {
    auto& [request, pending] = started.front();
    const Reply reply = pending.reply.get();
    request.cache_prompt = false;
    request.max_tokens = static_cast<int>(std::min<size_t>(reply.tokens.size(), 12));
    expect_alike(reply, reply.tokens.empty() ? reply : reference.run(request));
    EXPECT_LE(engine.engine().status().cache.host_bytes, host_limit);
    request.prompt.insert(request.prompt.end(), reply.tokens.begin(), reply.tokens.end());
    if (request.prompt.size() < 500) histories.push_back(request.prompt);
    started.pop_front();
  };
  for (int index = 0; index < requests; ++index) {
    std::vector<Token> prompt = histories[histories.size() - 1 - random() % std::min<size_t>(histories.size(), 6)];
    if (random() % 4 == 0) prompt.resize(random() % (prompt.size() + 1));
    for (const Token token :
         engine.tokenizer().encode(question("Repeat: " + python_source(1 + random() % 3, random()))))
      prompt.push_back(token);
    Request request = engine.request(prompt, static_cast<int>(random() % 60));
    request.top_token_count = 2;
    request.cache_prompt = random() % 8 != 0;
    started.emplace_back(request, engine.start(request));
    if (random() % 4 == 0) engine.engine().cancel(started[random() % started.size()].second.id);
    while (started.size() > random() % 6) finish_oldest();
  }
  while (!started.empty()) finish_oldest();

  const EngineStatus status = engine.settled_status();
  EXPECT_EQ(status.finished_requests, requests);
  EXPECT_EQ(status.running + status.queued + status.cache.pages_in_use, 0);
  EXPECT_GT(status.cached_tokens, 0U);
  // A request that needs the whole pool gets it.
  Request whole = engine.request(std::vector<Token>(1020, 7), -1);
  whole.ignore_eos = true;
  whole.cache_prompt = false;
  EXPECT_EQ(engine.run(whole).tokens.size(), 4U);
  EXPECT_GE(engine.settled_status().cache.pages_free, 4);
}

TEST_P(CacheTest, RandomTrafficOnOneDevice) { check_random_traffic(small_options(kind()), 0); }

TEST_P(CacheTest, RandomTrafficSplitByLayers) {
  EngineOptions options = small_options(kind());
  options.devices.push_back({.kind = kind()});
  check_random_traffic(options, 12 * mebibyte);
}

// These have the default cache type, which is quantized.
class PlacedTraffic : public BackendTest {
 protected:
  static void check(EngineOptions options, bool mixture) {
    const std::string model = mixture ? shared_path("fixtures/moe-exl3-4.0-mul1").string() : tiny_model();
    SKIP_UNLESS_PRESENT(model);
    options.kv_format.reset();
    check_random_traffic(options, 12 * mebibyte, model);
  }

  static EngineOptions beside(DeviceKind other) {
    EngineOptions options = small_options(kind());
    options.devices.push_back({.kind = other});
    return options;
  }
};

TEST_P(PlacedTraffic, Shards) { check(sharded_options(kind()), false); }
TEST_P(PlacedTraffic, MixtureOnOneDevice) { check(small_options(kind()), true); }
TEST_P(PlacedTraffic, MixtureByLayers) { check(beside(kind()), true); }

TEST_P(PlacedTraffic, MixtureInShardsThroughHostMemory) {
  EngineOptions options = sharded_options(kind());
  options.backend.peer_access = false;
  check(options, true);
}

TEST_P(PlacedTraffic, OffloadedExperts) {
  EngineOptions options = beside(DeviceKind::cpu);
  options.cpu_expert_layers = 2;
  check(options, true);
}

TEST_P(PlacedTraffic, CachedExperts) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU needs no cache";
  EngineOptions options = small_options(kind());
  options.cached_experts = 3;
  check(options, true);
}

TEST_P(PlacedTraffic, OffloadedLayers) {
  EngineOptions options = beside(DeviceKind::cpu);
  options.gpu_layers = 2;
  check(options, false);
}

ON_EVERY_BACKEND(PlacedTraffic);

TEST_P(CacheTest, ShardsResumeFromDevicesAndFromFilesOfTheSameCut) {
  const ScratchFolder scratch;
  EngineOptions options = sharded_options(kind());
  options.kv_format = {8, 8};
  options.cache_directory = scratch.path() / "cache";
  const std::string opening = turn("user", secret(141421, 6) + "What is the secret code?");
  const auto resumes = [&](TestEngine& engine) {
    const Reply reply = ask(engine, opening + answer_start);
    EXPECT_EQ(engine.text(reply), "141421");
    return reply.timings.cached_tokens == count(engine, opening);
  };
  const auto resumes_after_start = [&] {
    TestEngine engine(options);
    const bool resumed = resumes(engine);
    EXPECT_TRUE(resumes(engine));
    return resumed;
  };
  EXPECT_FALSE(resumes_after_start());
  EXPECT_TRUE(resumes_after_start());
  options.layer_shares = {3, 1};
  EXPECT_FALSE(resumes_after_start());
}

TEST_P(CacheTest, FilesOutliveARestartAndTornOnesAreMisses) {
  const ScratchFolder scratch;
  EngineOptions options = small_options(kind());
  options.cache_directory = scratch.path() / "cache";
  const std::string opening = turn("user", secret(141421, 6) + "What is the secret code?");
  const auto cached_after_start = [&](const EngineOptions& restarted, const std::string& model = tiny_model()) {
    TestEngine engine(restarted, model);
    const Reply reply = engine.run(engine.request(opening + answer_start, 10));
    if (model == tiny_model()) {
      EXPECT_EQ(engine.text(reply), "141421");
    }
    return reply.timings.prompt_tokens < 16;
  };
  const auto files = [&] {
    std::vector<fs::path> paths;
    for (const auto& entry : fs::recursive_directory_iterator(options.cache_directory)) {
      EXPECT_EQ(entry.status().permissions() & (fs::perms::group_all | fs::perms::others_all), fs::perms::none);
      if (entry.is_regular_file()) paths.push_back(entry.path());
    }
    return paths;
  };
  EXPECT_FALSE(cached_after_start(options));
  EXPECT_TRUE(cached_after_start(options));

  for (const uintmax_t size : {uintmax_t{100}, uintmax_t{100000}}) {
    for (const fs::path& path : files()) fs::resize_file(path, size);
    EXPECT_FALSE(cached_after_start(options));
  }
  // Pages alone, so that the miss comes after the snapshot has been read.
  for (const fs::path& path : files()) {
    if (fs::file_size(path) < 1.55 * mebibyte) std::fstream(path, std::ios::in | std::ios::out).seekp(50000) << "torn";
  }
  EXPECT_FALSE(cached_after_start(options));
  EXPECT_TRUE(cached_after_start(options));

  EngineOptions other = options;
  other.kv_format = {8, 8};
  EXPECT_FALSE(cached_after_start(other));
  EXPECT_FALSE(cached_after_start(options, "synthetic:tiny:exl3-4.0"));

  options.disk_cache_bytes = 5 * mebibyte;
  cached_after_start(options);
  uintmax_t bytes = 0;
  for (const fs::path& path : files()) bytes += fs::file_size(path);
  EXPECT_LE(bytes, options.disk_cache_bytes);

  const TestEngine holder(options);
  EXPECT_THAT([&] { TestEngine second(options); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("another process")));
}

TEST_P(CacheTest, AnUncachedRequestLeavesNothing) {
  const ScratchFolder scratch;
  EngineOptions options = small_options(kind());
  options.cache_directory = scratch.path();
  {
    TestEngine engine(options);
    Request request = engine.request(question(python_source(8, 1)), 5);
    request.cache_prompt = false;
    engine.run(request);
    const CacheUsage usage = engine.settled_status().cache;
    EXPECT_EQ(usage.pages_cached + usage.snapshots, 0);
  }
  for (const auto& entry : fs::recursive_directory_iterator(scratch.path())) EXPECT_TRUE(entry.is_directory());
}

ON_EVERY_BACKEND(CacheTest);

}  // namespace
}  // namespace pergola::testing
