// Not tests: each prints a table for the docs. Choose one with --gtest_filter.
#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>

#include "engine/support/test_engine.h"
#include "model/support/probe.h"
#include "model/support/references.h"
#include "support/paths.h"

namespace pergola::testing {
namespace {

DeviceKind best_device() { return list_gpus().empty() ? DeviceKind::cpu : DeviceKind::cuda; }

void print_cache_divergence(const std::string& model, std::span<const std::vector<Token>> rows) {
  const auto probe = [&](KvFormat format) { return Probe(model, {.devices = {best_device()}, .kv_format = format}); };
  const std::vector<std::string> types = {"8", "8,6", "7", "6", "6,4", "5", "4", "3", "2"};
  std::vector<double> sums(types.size());
  for (const std::vector<Token>& row : rows) {
    const std::vector<float> expected = probe({}).by_prefill(row, 512);
    for (size_t index = 0; index < types.size(); ++index) {
      const std::vector<float> logits = probe(parse_kv_format(types[index])).by_prefill(row, 512);
      sums[index] += mean_divergence(expected, logits, static_cast<int>(logits.size() / row.size()));
    }
  }
  for (size_t index = 0; index < types.size(); ++index)
    fmt::println("--kv {}: {:.2g}", types[index], sums[index] / rows.size());
}

TEST(CacheDivergence, Fixture) {
  print_cache_divergence(shared_path("fixtures/dense-bf16"), std::vector(1, passage_tokens()));
}

TEST(CacheDivergence, SmolLm2) {
  const std::vector<std::vector<Token>> rows = smollm2_rows();
  print_cache_divergence(smollm2_location(), std::vector{rows.at(0), rows.at(10), rows.at(20), rows.at(30)});
}

struct Way {
  const char* name;
  Speculation speculation;
  FixedDrafts drafts;
};

struct Workload {
  const char* name;
  int request_count;
  bool sampled;
  std::function<Request(TestEngine&, int index)> make_request;
};

void print_tokens_per_round(const std::string& model, const std::vector<Way>& ways,
                            const std::vector<Workload>& workloads) {
  spdlog::set_level(spdlog::level::warn);
  for (const Way& way : ways) {
    fmt::print("{:18}", way.name);
    for (const Workload& workload : workloads) {
      TestEngine engine(small_options(best_device(), way.speculation), model);
      double tokens = 0;
      int rounds = 0;
      for (int index = 0; index < workload.request_count; ++index) {
        Request request = workload.make_request(engine, index);
        request.fixed_drafts = way.drafts;
        if (workload.sampled)
          request.sampler = {.temperature = 1, .top_k = 20, .top_p = 0.95F, .seed = static_cast<uint64_t>(index)};
        const Reply reply = engine.run(request);
        if (&way == ways.data() && index < 2)
          ::testing::Test::RecordProperty(fmt::format("{}-{}", workload.name, index), engine.text(reply));
        tokens += reply.timings.output_tokens - 1;
        rounds += reply.timings.rounds;
      }
      fmt::print("  {} {:.2f} ({} rounds)", workload.name, tokens / rounds, rounds);
    }
    fmt::println("");
  }
}

// About ten lines of Python's library.
std::string library_source(int index) {
  static const Tokenizer tokenizer(open_checkpoint(smollm2_location())->read_text_assets().vocabulary);
  static const std::vector<std::vector<Token>> rows = smollm2_rows();
  const std::string text = tokenizer.decode(rows.at(24 + index % 16));
  const size_t start = text.find('\n', 400 * static_cast<size_t>(index / 16)) + 1;
  return text.substr(start, text.find('\n', start + 200) - start);
}

void print_fixture_rounds(const std::vector<Workload>& workloads) {
  print_tokens_per_round(shared_path("fixtures/gguf/dense-Q4_K_M.gguf"),
                         {{"chain of 3", Speculation::mtp, {3, 0}},
                          {"chain of 7", Speculation::mtp, {7, 0}},
                          {"MTP tree, 8 rows", Speculation::mtp, {7, 8}},
                          {"4 steps, 8 rows", Speculation::automatic, {4, 8}},
                          {"7 steps, 8 rows", Speculation::automatic, {7, 8}},
                          {"chain of 15", Speculation::mtp, {15, 0}},
                          {"lookup, 16 rows", Speculation::lookup, {0, 16}},
                          {"6 steps, 16 rows", Speculation::automatic, {6, 16}},
                          {"15 steps, 16 rows", Speculation::automatic, {15, 16}}},
                         workloads);
}

auto asking(std::string (*task)(int index)) {
  return [task](TestEngine& engine, int index) { return engine.request(question(task(index))); };
}

TEST(TokensPerRound, Fixture) {
  print_fixture_rounds(
      {{"code", 12, true, asking([](int) { return std::string("Write some Python."); })},
       {"edit", 12, false, asking([](int index) { return "Rename raise to return:\n" + python_source(2, index); })},
       {"copy", 12, false, asking([](int index) { return "Repeat: " + python_source(2, index); })}});
}

TEST(TokensPerRound, FixtureOnRealCode) {
  print_fixture_rounds(
      {{"edit", 32, false, asking([](int index) { return "Rename self to item:\n" + library_source(index); })},
       {"copy", 32, false, asking([](int index) { return "Repeat: " + library_source(index); })}});
}

const std::string smollm2_answer = "<|im_start|>assistant\n";

// The reply is begun for it, or so small a model explains the file instead.
Request smollm2_edit(TestEngine& engine, int index) {
  const std::vector<Token> row = smollm2_rows().at(24 + index);
  const std::string file = engine.tokenizer().decode(std::span(row).first(200));
  const std::string start = engine.tokenizer().decode(std::span(row).first(8));
  return engine.request(turn("user", "Fix any spelling mistakes in this file:\n```\n" + file + "\n```") +
                            smollm2_answer + "```\n" + start,
                        180);
}

TEST(TokensPerRound, SmolLm2) {
  const auto told = [](const char* task) {
    return [task](TestEngine& engine, int) { return engine.request(turn("user", task) + smollm2_answer, 128); };
  };
  print_tokens_per_round(smollm2_location(), {{"lookup, 16 rows", Speculation::lookup, {0, 16}}},
                         {{"prose", 2, true, told("Write a story about a lighthouse keeper.")},
                          {"code", 2, true, told("Write a Python class for a linked list.")},
                          {"edit", 4, false, smollm2_edit}});
}

}  // namespace
}  // namespace pergola::testing
