#include <gmock/gmock.h>

#include "core/error.h"
#include "model/shards/divider.h"

namespace pergola::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::vector<Shard> divide(const std::string& model, const std::vector<double>& shares) {
  return ShardDivider(*open_checkpoint("synthetic:" + model)).divide(shares);
}

TEST(MatrixCut, KeepsTheWeightsOfItsIntervals) {
  const std::vector<Interval> intervals = {{512, 256}, {0, 256}};
  for (const std::string weights : {"bf16", "q8_0", "q6_k", "exl3-2.5"}) {
    const auto checkpoint = open_checkpoint("synthetic:tiny:" + weights);
    for (const MatrixSide side : {MatrixSide::outputs, MatrixSide::inputs}) {
      const bool cuts_outputs = side == MatrixSide::outputs;
      const Matrix whole = checkpoint->matrix(cuts_outputs ? "layers.3.self_attn.q_proj" : "layers.3.self_attn.o_proj");
      Matrix part = cut_shape(whole, {side, intervals});
      const std::vector<std::byte> bytes = cut_bytes(whole, {side, intervals});
      part.bytes = bytes;

      const std::vector<float> all = decode_matrix(whole);
      const auto source = [](int index) { return index < 256 ? index + 512 : index - 256; };
      std::vector<float> expected;
      for (int row = 0; row < (cuts_outputs ? 512 : whole.outputs); ++row) {
        for (int column = 0; column < (cuts_outputs ? whole.inputs : 512); ++column)
          expected.push_back(cuts_outputs ? all[source(row) * whole.inputs + column]
                                          : all[row * whole.inputs + source(column)]);
      }
      EXPECT_TRUE(decode_matrix(part) == expected) << weights << " " << whole.name;
    }
  }
}

TEST(MatrixCut, RefusesToGoThroughABlock) {
  const Matrix matrix = open_checkpoint("synthetic:tiny:q4_k")->matrix("layers.0.mlp.down_proj");
  const MatrixCut cut = {MatrixSide::inputs, {{0, 128}}};
  EXPECT_THAT([&] { cut_shape(matrix, cut); }, ThrowsMessage<Error>(AllOf(HasSubstr("down_proj"), HasSubstr("256"))));
}

TEST(Shards, ValueHeadsFollowTheirKeyHeadsInEitherOrder) {
  const Shard shard = {.key_heads = {4, 2}};
  const auto heads = [&](const std::string& weights) {
    const ModelConfig config = open_checkpoint("synthetic:27b:" + weights)->config();
    return find_cut(config, shard, "layers.0.linear_attn.decay").value_or(TensorCut()).cut.intervals;
  };
  EXPECT_THAT(heads("exl3-4.0"), ElementsAre(Interval{12, 6}));
  EXPECT_THAT(heads("q4_k_m"), ElementsAre(Interval{4, 2}, Interval{20, 2}, Interval{36, 2}));
}

TEST(Shards, AreAlignedToTheFormatsBlocks) {
  const Shard trellis = divide("27b:exl3-4.0", {69, 31}).at(0);
  EXPECT_EQ(trellis, (Shard{{0, 3}, {0, 11}, {0, 94 * 128}, {}, false}));
  // Two tiled heads lie in each block of the output projection.
  const Shard blocks = divide("27b:q4_k_m", {69, 31}).at(0);
  EXPECT_EQ(blocks, (Shard{{0, 3}, {0, 12}, {0, 47 * 256}, {}, false}));
}

TEST(Shards, EveryDeviceHasSomeOfTheExpertsWidth) {
  const Shard small = divide("35b-a3b:exl3-4.0", {100, 1}).at(1);
  EXPECT_EQ(small, (Shard{{2, 0}, {16, 0}, {384, 128}, {384, 128}, true}));
}

TEST(Shards, AWidthThatCannotBeCutIsRefusedByName) {
  EXPECT_THAT([] { divide("tiny-moe:q4_k_m", {1, 1}); },
              ThrowsMessage<Error>(
                  AllOf(HasSubstr("width of 256"), HasSubstr("experts.0.down_proj"), HasSubstr("blocks of 256"))));
  EXPECT_THAT([] { divide("tiny-moe:bf16", {1, 1, 1}); },
              ThrowsMessage<Error>(AllOf(HasSubstr("3 devices"), HasSubstr("multiple of 128"))));
}

}  // namespace
}  // namespace pergola::testing
