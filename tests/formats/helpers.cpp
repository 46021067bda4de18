#include "helpers.h"

#include <cmath>
#include <cstring>

#include "formats/tensor_list.h"

namespace pergola::testing {
namespace {

namespace fs = std::filesystem;

double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  double error = actual.size() == expected.size() ? 0 : INFINITY;
  double energy = 0;
  for (size_t index = 0; index < std::min(actual.size(), expected.size()); index += 1 + expected.size() / 3001) {
    error += (actual[index] - expected[index]) * (actual[index] - expected[index]);
    energy += expected[index] * expected[index];
  }
  return std::sqrt(error / energy);
}

}  // namespace

void read_every_tensor(const Checkpoint& model) {
  visit_trunk_tensors(model.config(), [&](const TensorSpec& spec) {
    if (!is_matrix(spec.role)) {
      ASSERT_EQ(model.vector(spec.name()).size(), spec.outputs * spec.inputs);
      return;
    }
    const Matrix matrix = model.matrix(spec.name());
    ASSERT_EQ(matrix.bytes.size(), matrix.byte_count());
    std::byte last{};
    read_bytes(matrix, matrix.byte_count() - 1, std::span(&last, 1));
  });
}

void expect_same_weights(const Checkpoint& actual, const Checkpoint& expected, double tolerance) {
  const DeltaConfig& delta = actual.config().delta;
  const bool is_reordered = delta.tiled_heads != expected.config().delta.tiled_heads;
  const TensorVisitor compare = [&](const TensorSpec& spec) {
    if (is_reordered && spec.leaf.starts_with("linear_attn") && spec.role != TensorRole::plain_norm &&
        spec.role != TensorRole::decay) {
      return;
    }
    std::vector<float> values = actual.vector(spec.name());
    if (is_reordered && spec.role == TensorRole::decay) {
      const std::vector<float> tiled = values;
      for (int head = 0; head < delta.value_head_count; ++head) {
        values[delta.key_head(head) * delta.value_head_count / delta.key_head_count + head / delta.key_head_count] =
            tiled[head];
      }
    }
    EXPECT_LE(relative_error(values, expected.vector(spec.name())), is_matrix(spec.role) ? tolerance : 1e-6)
        << spec.name();
  };
  if (actual.contains("embed_tokens")) visit_trunk_tensors(actual.config(), compare);
  if (actual.contains("mtp.fc")) visit_mtp_tensors(actual.config(), compare);
}

std::vector<double> sizes_of(const ModelConfig& config) {
  std::vector<double> sizes = {config.norm_epsilon, config.attention.rotary.base};
  for (const int size :
       {config.vocabulary_size, config.hidden_size, config.feed_forward_size, config.max_context,
        config.attention.head_count, config.attention.kv_head_count, config.attention.head_size,
        config.attention.rotary.dimensions, config.delta.key_head_count, config.delta.value_head_count,
        config.experts.count, config.experts.chosen, config.experts.width, config.experts.shared_width}) {
    sizes.push_back(size);
  }
  for (const Mixer mixer : config.layers) sizes.push_back(mixer == Mixer::attention ? 1 : 0);
  return sizes;
}

void expect_same_text(const TextAssets& actual, const TextAssets& expected) {
  EXPECT_TRUE(actual.vocabulary.tokens == expected.vocabulary.tokens);
  EXPECT_TRUE(actual.vocabulary.merges == expected.vocabulary.merges);
  ASSERT_EQ(actual.vocabulary.added.size(), expected.vocabulary.added.size());
  for (size_t index = 0; index < actual.vocabulary.added.size(); ++index) {
    EXPECT_EQ(actual.vocabulary.added[index].id, expected.vocabulary.added[index].id);
    EXPECT_EQ(actual.vocabulary.added[index].special, expected.vocabulary.added[index].special);
  }
  EXPECT_EQ(actual.chat_template, expected.chat_template);
  EXPECT_EQ(actual.stop_tokens, expected.stop_tokens);
  EXPECT_EQ(actual.sampling.top_p, expected.sampling.top_p);
  EXPECT_EQ(actual.sampling.top_k, expected.sampling.top_k);
}

void mutate(const fs::path& path, size_t region, const std::string& location, int trial_count, bool with_text) {
  const auto use = [&] {
    const auto model = open_checkpoint(location);
    read_every_tensor(*model);
    if (with_text) model->read_text_assets();
  };
  const std::string original = read_file(path).substr(0, region);
  const bool is_json = path.extension() != ".gguf";
  int refusal_count = 0;
  for (int trial = 0; trial < trial_count; ++trial) {
    std::string damaged = original;
    uint64_t draws = 0;
    const auto draw = [&](uint64_t limit) { return random_bits(trial, draws++) % limit; };
    for (uint64_t count = 1 + draw(3); count > 0; --count) {
      size_t place = draw(damaged.size());
      if (is_json && draw(4) > 0) {
        // Changed numbers get past the JSON parser.
        place = damaged.find_first_of("0123456789", place);
        if (place != std::string::npos) damaged[place] = "0123456789-e"[draw(12)];
      } else {
        const size_t length = std::min<size_t>(1 << draw(4), damaged.size() - place);
        const uint64_t values[] = {0, ~uint64_t{0}, 0x7FFFFFFF, draw(45), draw(~uint64_t{0})};
        std::memcpy(&damaged[place], &values[draw(5)], length);
      }
    }
    File(path, O_WRONLY).write(damaged);
    SCOPED_TRACE(trial);
    if (refusal(use) != "no error") ++refusal_count;
  }
  File(path, O_WRONLY).write(original);
  EXPECT_GT(refusal_count, trial_count / 20) << path;
  EXPECT_LT(refusal_count, trial_count) << path;
}

}  // namespace pergola::testing
