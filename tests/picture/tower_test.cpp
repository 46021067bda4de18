#include "backend/oracles/tower.h"
#include "core/scratch_folder.h"

#include <gmock/gmock.h>

#include <deque>
#include <fstream>

#include "backend/harness.h"
#include "backend/oracles/values.h"
#include "core/error.h"
#include "formats/checkpoint.h"
#include "formats/safetensors.h"
#include "formats/synthetic.h"
#include "formats/tower/reader.h"
#include "picture/picture.h"
#include "support/paths.h"

namespace pergola::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

class TowerReference : public BackendTest {
 protected:
  static double error(const char* name, const TowerWeights& weights, const fs::path& picture,
                      const fs::path& expected) {
    const MappedFile file(picture);
    auto image = std::make_shared<Image>(read_picture(file.text(), fit_picture(measure_picture(file.text()), {})));
    const double found = relative_error(TowerRig(kind(), weights, 256).encode(image),
                                        widen(SafetensorsFile(expected).floats("embeddings")));
    fmt::println("{} {}: an RMS error of {:.2g}%", name, picture.stem().string(), 100 * found);
    return found;
  }
};

TEST_P(TowerReference, EveryFormatGivesTheFixturesEmbeddings) {
  SKIP_UNLESS_PRESENT(shared_path("fixtures/expected"));
  for (const char* model : {"dense-bf16", "dense-exl3-4.0-mul1", "dense-exl3-3.5-half", "gguf/dense-Q4_K_M.gguf"}) {
    const auto checkpoint = open_checkpoint(shared_path("fixtures") / model);
    const auto weights = checkpoint->find_tower();
    ASSERT_NE(weights, nullptr) << model;
    for (const std::string picture : {"red-centre", "blue-top-right"}) {
      const fs::path folder = shared_path("fixtures/expected");
      EXPECT_LT(error(model, *weights, folder / (picture + ".png"), folder / (picture + ".safetensors")), 0.02)
          << model << ", " << picture;
    }
  }
}

// tools/make_vision_references.py gives transformers the same weights.
TEST_P(TowerReference, TheRealShapeAgreesWithTransformers) {
  std::deque<std::vector<std::byte>> storage;
  const auto make = [&](const std::string& name, int outputs, int inputs) -> std::optional<Matrix> {
    const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
    if (name == second_frame_name || has("q_proj")) return std::nullopt;
    const int exponent = has("norm") ? 14 : has("bias") || has("pos_") ? 12 : has("fc2") ? 8 : 10;
    const SyntheticBytes recipe = {seed_of(name), {0xFF, 0x83}, {0, static_cast<uint8_t>(exponent << 2)}};
    std::vector<std::byte>& bytes = storage.emplace_back(size_t{2} * outputs * inputs);
    read_bytes({name, TensorType::f16, outputs, inputs, {}, recipe}, 0, bytes);
    return Matrix{name, TensorType::f16, outputs, inputs, bytes};
  };
  const fs::path data = source_path("tests/picture/data");
  EXPECT_LT(error("27b", *read_tower({2, 1152, 16, 4304, 256}, make), data / "rgb.png", data / "tower.safetensors"),
            0.005);
}

ON_EVERY_BACKEND(TowerReference);

TEST(TowerFiles, AreRankedByNameAndThenPrecision) {
  const auto rank = [](const std::vector<std::string>& paths, bool is_one_model = false) {
    return rank_tower_files(paths, "models/Qwen3.6-27B-UD-Q4_K_XL.gguf", is_one_model);
  };
  EXPECT_THAT(
      rank({"mmproj-F32.gguf", "mmproj-BF16.gguf", "Qwen3.6-27B.mmproj-Q8_0.gguf", "MMPROJ-model-f16.GGUF"}),
      ElementsAre("Qwen3.6-27B.mmproj-Q8_0.gguf", "MMPROJ-model-f16.GGUF", "mmproj-BF16.gguf", "mmproj-F32.gguf"));
  EXPECT_THAT(rank({"mmproj-Qwen3.5-27B-F16.gguf", "mmproj-F16.gguf.part", "Qwen3.6-27B-F16.gguf"}), IsEmpty());
  EXPECT_THAT(rank({"mmproj-Qwen3.5-27B-F16.gguf"}, true), ElementsAre("mmproj-Qwen3.5-27B-F16.gguf"));
}

TEST(TowerFiles, AreFoundOnlyWhereTheyFit) {
  const fs::path tower = shared_path("fixtures/gguf/mmproj-dense-F16.gguf");
  SKIP_UNLESS_PRESENT(tower);
  EXPECT_EQ(find_tower_beside(shared_path("fixtures/gguf/moe-IQ4_XS.gguf"), 256), nullptr);
  EXPECT_THROW(open_gguf_tower(shared_path("fixtures/gguf/moe-IQ4_XS.gguf")), Error);

  const ScratchFolder folder;
  const fs::path model = folder.path() / "Q8_0/model-Q8_0-00001-of-00002.gguf";
  fs::create_directory(model.parent_path());
  std::ofstream(folder.path() / "mmproj-F16.gguf") << "<html>";
  EXPECT_THROW(find_tower_beside(model, 256), Error);
  fs::remove(folder.path() / "mmproj-F16.gguf");
  fs::create_symlink(fs::absolute(tower), folder.path() / "mmproj-BF16.gguf");
  EXPECT_NE(find_tower_beside(model, 256), nullptr);
  EXPECT_EQ(find_tower_beside(model, 5120), nullptr);
}

}  // namespace
}  // namespace pergola::testing
