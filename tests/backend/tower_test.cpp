#include "backend/oracles/tower.h"

#include "backend/harness.h"
#include "backend/oracles/values.h"
#include "formats/synthetic.h"

namespace pergola::testing {
namespace {

using Kind = TowerPart::Kind;

constexpr TowerConfig real_shape = {2, 1152, 16, 4304, 5120};
constexpr TowerConfig small_shape = {2, 128, 2, 256, 256};

class VisionTower : public BackendTest {};

// The CPU's tower is held to transformers in the model's tests.
class GpuTower : public BackendTest {
 protected:
  static void expect_like_cpu(const TowerWeights& weights, int rows, int columns, double tolerance = 0.005) {
    const auto image = patterned_image(rows, columns, 1);
    const std::vector<double> expected = widen(TowerRig(DeviceKind::cpu, weights, rows * columns).encode(image));
    TowerRig rig(kind(), weights, rows * columns);
    rig.disturb();
    const std::vector<float> actual = rig.encode(image);
    EXPECT_LT(worst_row_error(actual, expected, weights.config.output_size), tolerance)
        << "width " << weights.config.width << ", " << rows << " by " << columns << " tokens; over all rows "
        << relative_error(actual, expected);
  }
};

TEST_P(GpuTower, EachKindOfPartMatchesTheCpu) {
  for (const TowerConfig& config : {small_shape, real_shape}) {
    for (const bool quantized : {false, true}) {
      for (const auto& [kept, name] : {std::pair(Kind::merger, "nothing"), std::pair(Kind::feed_forward, "MLPs"),
                                       std::pair(Kind::attention, "attention")}) {
        SCOPED_TRACE(std::string(quantized ? "EXL3" : "F16") + ", between embedding and merger: " + name);
        const auto weights = synthetic_tower(config, quantized);
        std::erase_if(weights->parts, [kept](const TowerPart& part) {
          return part.kind != Kind::embedding && part.kind != Kind::merger && part.kind != kept;
        });
        expect_like_cpu(*weights, 5, 7);
      }
    }
  }
}

TEST_P(GpuTower, PicturesOfAnySizeMatchTheCpu) {
  const auto weights = synthetic_tower(real_shape, true);
  for (const auto& [rows, columns] : {std::pair(1, 1), {8, 8}, {1, 67}, {23, 29}}) {
    expect_like_cpu(*weights, rows, columns);
  }
}

TEST_P(GpuTower, GgufTypesMatchTheCpu) {
  for (const TensorType type : {TensorType::bf16, TensorType::q8_0, TensorType::iq3_s}) {
    SCOPED_TRACE(static_cast<int>(type));
    const auto weights = synthetic_tower({1, 256, 4, 512, 256}, false);
    for (TowerPart& part : weights->parts) {
      for (Matrix& matrix : part.inputs) {
        matrix.type = type;
        matrix.synthetic = synthetic_blocks(type, 0.04F, seed_of(matrix.name));
      }
    }
    // The CPU rounds the inputs of quantized blocks to eight bits.
    expect_like_cpu(*weights, 4, 6, type == TensorType::bf16 ? 0.005 : 0.025);
  }
}

TEST_P(VisionTower, StepsBetweenSlicesAndAbandonedPicturesChangeNothing) {
  const auto weights = synthetic_tower(small_shape, true);
  const auto image = patterned_image(9, 11, 2);
  TowerRig rig(kind(), *weights, 128);
  const std::vector<float> expected = rig.encode(image);

  Tower& tower = rig.tower();
  tower.start(patterned_image(8, 16, 3));
  EXPECT_FALSE(tower.advance({}));
  tower.start(image);
  int slices = 1;
  for (; !tower.advance({}); ++slices) {
    tower.make_way();
    rig.disturb();
  }
  EXPECT_GE(slices, std::ssize(weights->parts));
  EXPECT_TRUE(tower.take_embeddings() == expected);
}

TEST_P(VisionTower, RefusesPicturesThatItHasNoRoomFor) {
  const auto weights = synthetic_tower(small_shape, false);
  TowerRig rig(kind(), *weights, 64);
  EXPECT_ANY_THROW(rig.tower().start(patterned_image(5, 13, 1)));
  EXPECT_ANY_THROW(rig.tower().start(std::make_shared<Image>(ImageSize{48, 32}, std::vector<uint8_t>(48 * 32 * 3))));
}

ON_EVERY_BACKEND(VisionTower);
INSTANTIATE_TEST_SUITE_P(, GpuTower, ::testing::Values(DeviceKind::cuda), backend_name);

}  // namespace
}  // namespace pergola::testing
