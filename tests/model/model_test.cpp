#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "backend/harness.h"
#include "core/error.h"
#include "model/support/probe.h"
#include "model/support/references.h"
#include "support/paths.h"

namespace pergola::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr double unquantized_bound = 1e-4;
constexpr double quantized_bound = 1e-3;

std::string fixture(const std::string& name) { return shared_path("fixtures/" + name); }

std::vector<Token> arbitrary_tokens(int count, int vocabulary_size) {
  std::vector<Token> tokens;
  for (int index = 0; index < count; ++index)
    tokens.push_back(static_cast<Token>(random_bits(7, index) % vocabulary_size));
  return tokens;
}

std::vector<std::pair<std::string, std::vector<double>>> unevenly_sharded_models() {
  return {{"synthetic:tiny:exl3-4.0", {2, 3, 3}}, {"synthetic:tiny-moe:q4_0", {2, 3}}};
}

// The figures go into the report of --gtest_output.
void expect_close(const std::string& label, std::span<const float> expected, std::span<const float> actual, int width,
                  double bound) {
  const double divergence = mean_divergence(expected, actual, width);
  ::testing::Test::RecordProperty(label, ::testing::PrintToString(divergence));
  EXPECT_LT(divergence, bound) << label;
}

class ModelTest : public BackendTest {
 protected:
  static void check_fixture(const std::string& name, double bound,
                            const ProbeOptions& options = {.devices = {kind()}}) {
    SKIP_UNLESS_PRESENT(fixture(name));
    const std::string stem = name.ends_with(".gguf") ? std::filesystem::path(name).stem().string() : name;
    const std::vector<float> expected = expected_floats(stem, "logits");
    const std::vector<Token> tokens = passage_tokens();
    Probe probe(fixture(name), options);
    EXPECT_EQ(probe.allocated_bytes(), probe.planned_bytes());
    expect_close(stem + "-prefill", expected, probe.by_prefill(tokens, 300), probe.width(), bound);
    expect_close(stem + "-steps", expected, probe.by_steps(tokens, 1), probe.width(), bound);
  }

  static ProbeOptions sharded(const std::vector<double>& shares) {
    return {.devices = std::vector(shares.size(), kind()), .tensor_shares = shares};
  }

  static void check_expert_cache(const std::string& location, int kept, const std::vector<DeviceKind>& devices) {
    if (!on_gpu()) GTEST_SKIP() << "the CPU needs no cache";
    const std::vector<Token> tokens = arbitrary_tokens(120, 2000);
    const std::span few = std::span(tokens).first(32);
    Probe resident(location, {.devices = devices});
    Probe probe(location, {.devices = devices, .cached_experts = kept});
    EXPECT_EQ(probe.allocated_bytes(), probe.planned_bytes());
    EXPECT_LT(probe.allocated_bytes().back(), resident.allocated_bytes().back());
    for (const int rows : {1, 8}) {
      SCOPED_TRACE(location + " " + std::to_string(rows));
      EXPECT_TRUE(probe.by_steps(few, rows) == resident.by_steps(few, rows));
      EXPECT_TRUE(probe.by_prefill(tokens, 12 * rows) == resident.by_prefill(tokens, 12 * rows));
    }
  }

  // Random weights give flat logits, whose divergence would hide much, so the logits themselves are compared. They also
  // put routers at near-ties, where a row rightly takes other experts, so a mixture is judged by its median row.
  static void check_against_cpu(const std::string& location, ProbeOptions options = {.devices = {kind()}}) {
    if (!on_gpu()) GTEST_SKIP() << "the CPU is the reference";
    const std::vector<Token> tokens = arbitrary_tokens(160, 248000);
    Probe reference(location, {.devices = {DeviceKind::cpu}});
    Probe in_bytes(location, options);
    options.eight_bit_prefill = false;
    Probe probe(location, options);
    EXPECT_EQ(probe.allocated_bytes(), probe.planned_bytes());
    const bool routed = open_checkpoint(location)->config().experts.count > 0;
    const auto error_of = [&](const char* label, std::span<const float> expected, std::span<const float> actual) {
      std::vector<double> rows;
      for (size_t first = 0; first < actual.size(); first += probe.width()) {
        double error = 0;
        double power = 0;
        for (size_t index = first; index < first + probe.width(); index += 7) {
          error += std::pow(expected[index] - actual[index], 2);
          power += std::pow(expected[index], 2);
        }
        rows.push_back(error / power);
      }
      std::ranges::sort(rows);
      const double mean = std::accumulate(rows.begin(), rows.end(), 0.0) / static_cast<double>(rows.size());
      const double error = std::sqrt(routed ? rows[rows.size() / 2] : mean);
      RecordProperty(label, ::testing::PrintToString(error));
      return error;
    };
    const auto expect_alike = [&](const char* label, std::span<const float> expected, std::span<const float> actual) {
      const double error = error_of(label, expected, actual);
      EXPECT_LT(error, 0.05) << label;
      return error;
    };
    const std::vector<float> expected = reference.by_prefill(tokens, 160);
    expect_alike("prefill", expected, probe.by_prefill(tokens, 160));
    expect_alike("steps", expected, probe.by_steps(std::span(tokens).first(24), 1));
    const double decode_error = expect_alike("trees", expected, probe.by_steps(tokens, 8));
    // With the reference's own 0.65%, an 8-bit prefill's 1.2% a product is 1.5 times a decode step's 0.65%.
    EXPECT_LT(error_of("bytes", expected, in_bytes.by_prefill(tokens, 160)), 2 * decode_error);
    const std::span few = std::span(tokens).first(33);
    expect_alike("drafts", reference.by_draft_head(few), probe.by_draft_head(few));
  }
};

TEST_P(ModelTest, DenseBf16) { check_fixture("dense-bf16", unquantized_bound); }
TEST_P(ModelTest, DenseExl3) { check_fixture("dense-exl3-4.0-mul1", quantized_bound); }
TEST_P(ModelTest, DenseExl3LowRate) { check_fixture("dense-exl3-2.5-mul1", quantized_bound); }
TEST_P(ModelTest, DenseExl3Mcg) { check_fixture("dense-exl3-3.5-mcg", quantized_bound); }
TEST_P(ModelTest, DenseExl3HalfRate) { check_fixture("dense-exl3-3.5-half", quantized_bound); }
TEST_P(ModelTest, DenseGguf) { check_fixture("gguf/dense-Q4_K_M.gguf", quantized_bound); }
TEST_P(ModelTest, DenseGgufEveryType) { check_fixture("gguf/dense-every-type.gguf", quantized_bound); }
TEST_P(ModelTest, MixtureBf16) { check_fixture("moe-bf16", unquantized_bound); }
TEST_P(ModelTest, MixtureExl3) { check_fixture("moe-exl3-4.0-mul1", quantized_bound); }
TEST_P(ModelTest, MixtureGguf) { check_fixture("gguf/moe-IQ4_XS.gguf", quantized_bound); }

TEST_P(ModelTest, SplitOverDevices) {
  check_fixture("dense-exl3-4.0-mul1", quantized_bound, {.devices = {kind(), kind(), kind()}});
  check_fixture("moe-exl3-4.0-mul1", quantized_bound, {.devices = {kind(), DeviceKind::cpu}});
  check_fixture("gguf/dense-Q4_K_M.gguf", quantized_bound, {.devices = {DeviceKind::cpu, kind()}});
}

TEST_P(ModelTest, ExpertsOnTheCpu) {
  check_fixture("moe-exl3-4.0-mul1", quantized_bound, {.devices = {kind()}, .offloaded_layers = 2});
  check_fixture("gguf/moe-IQ4_XS.gguf", quantized_bound, {.devices = {kind(), kind()}, .offloaded_layers = 4});
}

TEST_P(ModelTest, StreamedWeights) {
  check_fixture("moe-exl3-4.0-mul1", quantized_bound,
                {.devices = {kind()}, .offloaded_layers = 3, .streaming_rows = 1});
  check_fixture("gguf/moe-IQ4_XS.gguf", quantized_bound,
                {.devices = {kind(), kind()}, .offloaded_layers = 4, .streaming_rows = 1});
  check_fixture("dense-exl3-4.0-mul1", quantized_bound, {.devices = {DeviceKind::cpu, kind()}, .streaming_rows = 1});
}

// So they ran on the device, and each chunk found each layer's weights in the dock.
TEST_P(ModelTest, StreamedExpertsGiveTheBitsOfResidentOnes) {
  const std::vector<Token> tokens = arbitrary_tokens(300, 2000);
  for (const std::string location : {"synthetic:tiny-moe:q4_k_m", "synthetic:tiny-moe:exl3-4.0"}) {
    Probe resident(location, {.devices = {kind()}});
    Probe probe(location, {.devices = {kind()}, .offloaded_layers = 4, .streaming_rows = 30});
    EXPECT_EQ(probe.allocated_bytes(), probe.planned_bytes());
    for (const int rows : {30, 100})
      EXPECT_TRUE(probe.by_prefill(tokens, rows) == resident.by_prefill(tokens, rows)) << location << " " << rows;
    Probe on_cpu(location, {.devices = {kind()}, .offloaded_layers = 4});
    EXPECT_TRUE(probe.by_prefill(tokens, 25) == on_cpu.by_prefill(tokens, 25)) << location;
  }
}

// With slots for one layer's experts, and for a few more.
TEST_P(ModelTest, CachedExpertsGiveTheBitsOfResidentOnes) {
  check_expert_cache("synthetic:tiny-moe:q4_k_m", 1, {kind()});
  check_expert_cache("synthetic:tiny-moe:exl3-4.0", 5, {kind(), kind()});
}

TEST_P(ModelTest, ShardsOfDenseModels) {
  check_fixture("dense-bf16", unquantized_bound, sharded({1, 1}));
  check_fixture("dense-exl3-4.0-mul1", quantized_bound, sharded({3, 2}));
  check_fixture("gguf/dense-Q4_K_M.gguf", quantized_bound, sharded({1, 1}));
}

// The first, and then the last, has no heads of either kind.
TEST_P(ModelTest, ShardsOnMoreDevicesThanHeads) {
  check_fixture("dense-exl3-3.5-half", quantized_bound, sharded({2, 3, 3}));
  check_fixture("gguf/dense-every-type.gguf", quantized_bound, sharded({3, 1}));
}

TEST_P(ModelTest, ShardsOfMixtures) {
  check_fixture("moe-bf16", unquantized_bound, sharded({1, 1}));
  check_fixture("moe-exl3-4.0-mul1", quantized_bound, {.devices = {DeviceKind::cpu, kind()}, .tensor_shares = {2, 3}});
}

TEST_P(ModelTest, ShardsFeedAWholeDraftHead) {
  for (const std::string name : {"dense-bf16", "moe-bf16"}) {
    SKIP_UNLESS_PRESENT(fixture(name));
    Probe probe(fixture(name), sharded({1, 1}));
    expect_close(name, expected_floats(name, "mtp_logits"), probe.by_draft_head(passage_tokens()), probe.width(),
                 unquantized_bound);
  }
}

// The GGUF fixtures' blocks of 256 hold both key heads and an expert's whole width, which those of 32 do not.
TEST_P(ModelTest, ShardsOfTiledHeadsAgreeWithOneDevice) {
  const std::vector<Token> tokens = arbitrary_tokens(60, 2000);
  for (const std::string location : {"synthetic:tiny:q8_0", "synthetic:tiny-moe:q4_0"}) {
    Probe whole(location, {.devices = {kind()}});
    Probe probe(location, sharded({1, 1}));
    EXPECT_EQ(probe.allocated_bytes(), probe.planned_bytes());
    expect_close(location, whole.by_steps(tokens, 1), probe.by_steps(tokens, 1), probe.width(), quantized_bound);
  }
}

TEST_P(ModelTest, ShardedTreesGiveTheBitsOfSingleSteps) {
  const std::vector<Token> tokens = arbitrary_tokens(280, 2000);
  for (const auto& [location, shares] : unevenly_sharded_models()) {
    ProbeOptions options = sharded(shares);
    options.kv_format = {6, 4};
    Probe probe(location, options);
    EXPECT_TRUE(probe.by_steps(tokens, 1) == probe.by_steps(tokens, 8)) << location;
  }
}

TEST_P(ModelTest, ShardsGiveTheSameBitsThroughHostMemory) {
  const std::vector<Token> tokens = arbitrary_tokens(200, 2000);
  for (const auto& [location, shares] : unevenly_sharded_models()) {
    ProbeOptions options = sharded(shares);
    Probe direct(location, options);
    options.peer_access = false;
    Probe probe(location, options);
    EXPECT_TRUE(probe.by_prefill(tokens, 150) == direct.by_prefill(tokens, 150)) << location;
    EXPECT_TRUE(probe.by_steps(tokens, 3) == direct.by_steps(tokens, 3)) << location;
  }
}

// Rounding the head must cost about what 4 bits cost the trunk, and save memory.
TEST_P(ModelTest, AQuantizedTrunkRoundsItsDraftHead) {
  for (const auto& [trunk, lender] :
       {std::pair("gguf/dense-Q4_K_M.gguf", "dense-bf16"), {"gguf/moe-IQ4_XS.gguf", "moe-bf16"}}) {
    SKIP_UNLESS_PRESENT(fixture(trunk));
    Probe probe(fixture(trunk), {.devices = {kind()}, .draft_location = fixture(lender)});
    EXPECT_EQ(probe.allocated_bytes(), probe.planned_bytes());
    expect_close(lender, expected_floats(lender, "mtp_logits"), probe.by_draft_head(passage_tokens()), probe.width(),
                 0.05);
    EXPECT_LT(measure_weights(open_model_files(fixture(trunk), fixture(lender)), kind()).draft.bytes,
              measure_weights(open_model_files(fixture(lender)), kind()).draft.bytes / 2);
  }
}

// It may cost a tenth of what quantizing did, which the fixtures' README gives.
TEST_P(ModelTest, EightBitPrefillIsNegligible) {
  if (!on_gpu()) GTEST_SKIP() << "only GPUs have it";
  std::vector<Token> tokens;
  for (const auto& [name, quantizing_cost] : {std::pair("gguf/dense-Q4_K_M.gguf", 0.0082),
                                              {"gguf/moe-IQ4_XS.gguf", 0.0076},
                                              {"dense-exl3-4.0-mul1", 0.0048},
                                              {"dense-exl3-3.5-mcg", 0.0107},
                                              {"moe-exl3-4.0-mul1", 0.0052}}) {
    SKIP_UNLESS_PRESENT(fixture(name));
    while (tokens.size() < 800) std::ranges::copy(passage_tokens(), std::back_inserter(tokens));
    Probe bytes(fixture(name), {.devices = {kind()}, .context = 1024});
    Probe halves(fixture(name), {.devices = {kind()}, .context = 1024, .eight_bit_prefill = false});
    // The repetitions only make the chunk long, and are too easy to count.
    const size_t count = passage_tokens().size() * bytes.width();
    expect_close(name, std::span<const float>(halves.by_prefill(tokens, 1024)).first(count),
                 std::span<const float>(bytes.by_prefill(tokens, 1024)).first(count), bytes.width(),
                 quantizing_cost / 10);
  }
}

TEST_P(ModelTest, PrefillInUnevenChunks) {
  SKIP_UNLESS_PRESENT(fixture("dense-bf16"));
  Probe probe(fixture("dense-bf16"), {.devices = {kind()}});
  for (const int rows : {3, 77}) {
    expect_close(std::to_string(rows), expected_floats("dense-bf16", "logits"),
                 probe.by_prefill(passage_tokens(), rows), probe.width(), unquantized_bound);
  }
}

TEST_P(ModelTest, DraftHead) {
  for (const std::string name : {"dense-bf16", "moe-bf16"}) {
    SKIP_UNLESS_PRESENT(fixture(name));
    Probe probe(fixture(name), {.devices = {kind()}});
    expect_close(name, expected_floats(name, "mtp_logits"), probe.by_draft_head(passage_tokens()), probe.width(),
                 unquantized_bound);
  }
}

TEST_P(ModelTest, DraftHeadFromAnotherFile) {
  SKIP_UNLESS_PRESENT(fixture("dense-bf16"));
  Probe probe(fixture("dense-bf16"), {.devices = {kind()}, .draft_location = fixture("gguf/mtp-dense-Q8_0.gguf")});
  expect_close("q8_0", expected_floats("dense-bf16", "mtp_logits"), probe.by_draft_head(passage_tokens()),
               probe.width(), quantized_bound);
}

TEST_P(ModelTest, TreesGiveTheBitsOfSingleSteps) {
  const std::vector<Token> tokens = arbitrary_tokens(280, 2000);
  for (const std::string& location : {source_path("models/tiny").string(), std::string("synthetic:tiny-moe:q4_k_m")}) {
    Probe probe(location, {.devices = {kind()}, .kv_format = {6, 4}});
    const std::vector<float> single = probe.by_steps(tokens, 1);
    for (const int tokens_per_step : {3, 8}) {
      const std::vector<float> trees = probe.by_steps(tokens, tokens_per_step);
      EXPECT_EQ(std::memcmp(single.data(), trees.data(), sizeof(float) * single.size()), 0)
          << location << tokens_per_step;
    }
  }
}

TEST_P(ModelTest, SmolLm2) {
  SKIP_UNLESS_PRESENT(expected_path("smollm2.safetensors"));
  if (smollm2_location().empty()) GTEST_SKIP() << "SmolLM2 has not been pulled";
  const std::vector<float> expected = expected_floats("smollm2", "logits");
  Probe probe(smollm2_location(), {.devices = {kind()}});
  expect_close("prefill", expected, probe.by_prefill(smollm2_passage_tokens(), 512), probe.width(), unquantized_bound);
  expect_close("steps", expected, probe.by_steps(smollm2_passage_tokens(), 1), probe.width(), unquantized_bound);
}

TEST_P(ModelTest, RealWidthExl3) { check_against_cpu("synthetic:9b:exl3-4.0:layers=4"); }
TEST_P(ModelTest, RealWidthGguf) { check_against_cpu("synthetic:9b:q4_k_m:layers=4"); }
// Over more layers, 8-bit activations move most rows past some near-tie of a router.
TEST_P(ModelTest, RealWidthMixtureExl3) { check_against_cpu("synthetic:35b-a3b:exl3-4.0:layers=1"); }
TEST_P(ModelTest, RealWidthMixtureGguf) { check_against_cpu("synthetic:35b-a3b:q4_k_m:layers=4"); }
// It has more slots than a block has threads, and they are wider than some layers' experts.
TEST_P(ModelTest, RealWidthExpertCache) { check_expert_cache("synthetic:35b-a3b:q4_k_m:layers=4", 150, {kind()}); }
TEST_P(ModelTest, RealWidthShards) { check_against_cpu("synthetic:9b:exl3-4.0:layers=4", sharded({3, 2})); }
TEST_P(ModelTest, RealWidthMixtureShards) { check_against_cpu("synthetic:35b-a3b:q4_k_m:layers=4", sharded({1, 1})); }

ON_EVERY_BACKEND(ModelTest);

// The ramp and the gain that Qwen's setting for a million tokens must give.
TEST(Rotary, YarnStretchesTheSlowPairs) {
  const RotaryConfig config{.dimensions = 64, .base = 1e7, .yarn_factor = 4, .yarn_original_context = 262144};
  const std::vector<float> frequencies = rotary_frequencies(config);
  ASSERT_EQ(frequencies.size(), 32U);
  for (const auto& [pair, scale] : {std::pair(0, 1.0), {14, 1.0}, {18, 0.625}, {22, 0.25}, {31, 0.25}}) {
    EXPECT_FLOAT_EQ(frequencies[pair], std::pow(1e7, -pair / 32.0) * scale) << pair;
  }
  EXPECT_NEAR(rotary_gain(config), 1.13863, 1e-5);
  EXPECT_EQ(rotary_gain({.dimensions = 64, .base = 1e7}), 1);
}

TEST(ModelFiles, RefusesTheWrongDraftFile) {
  SKIP_UNLESS_PRESENT(fixture("dense-bf16"));
  EXPECT_THAT([] { open_model_files(fixture("moe-bf16"), fixture("dense-bf16")); },
              ThrowsMessage<Error>(HasSubstr("another size")));
  EXPECT_THAT([] { open_model_files(fixture("dense-bf16"), fixture("gguf/dense-every-type.gguf")); },
              ThrowsMessage<Error>(HasSubstr("no MTP head")));
  EXPECT_THAT([] { open_model_files(fixture("gguf/mtp-dense-Q8_0.gguf")); }, ThrowsMessage<Error>(HasSubstr("-md")));
}

}  // namespace
}  // namespace pergola::testing
