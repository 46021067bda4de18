#include <bit>
#include <cmath>

#include "formats/blocks.h"
#include "formats/names.h"
#include "formats/safetensors.h"
#include "formats/scalars.h"
#include "formats/synthetic.h"
#include "formats/trellis.h"
#include "helpers.h"

namespace pergola::testing {
namespace {

TEST(Scalars, EveryHalfWidensAsTheCompilerDoes) {
  for (uint32_t bits = 0; bits < 65536; ++bits) {
    const float expected = std::bit_cast<_Float16>(static_cast<uint16_t>(bits));
    if (std::isnan(expected)) {
      ASSERT_TRUE(std::isnan(widen_f16(bits)));
    } else {
      ASSERT_EQ(std::bit_cast<uint32_t>(widen_f16(bits)), std::bit_cast<uint32_t>(expected)) << bits;
    }
  }
}

TEST(Blocks, EveryTypeEqualsTheGgufPackage) {
  const SafetensorsFile golden(source_path("tests/formats/data/blocks.safetensors"));
  ASSERT_EQ(golden.tensors().size(), 2 * block_types().size());
  for (const TensorType type : block_types()) {
    const std::string name(tensor_type_name(type));
    const std::vector<float> expected = golden.floats(name + ".weights");
    const std::vector<float> actual =
        decode_matrix({.type = type, .outputs = 2, .inputs = 512, .bytes = golden.at(name + ".blocks").bytes});
    for (size_t index = 0; index < expected.size(); ++index) {
      ASSERT_TRUE(actual[index] == expected[index] || (std::isnan(actual[index]) && std::isnan(expected[index])))
          << name << " weight " << index << ": " << actual[index] << " for " << expected[index];
    }
  }
}

TEST(Trellis, CodebooksGiveThePublishedValues) {
  const auto sample = [](Codebook codebook) {
    const auto values = codebook_values(codebook);
    return std::vector{narrow_f16(values[0]), narrow_f16(values[1]), narrow_f16(values[0x1234]),
                       narrow_f16(values[0xFFFF])};
  };
  EXPECT_THAT(sample(Codebook::three_instruction), ElementsAre(0x3A25, 0xBB5B, 0xC066, 0xB110));
  EXPECT_THAT(sample(Codebook::mcg), ElementsAre(0x3F60, 0x304E, 0x3E0F, 0x3ACD));
  EXPECT_THAT(sample(Codebook::mul1), ElementsAre(0xC2E8, 0x3921, 0xB89E, 0xB936));
}

TEST(Trellis, HadamardIsSylvestersMatrix) {
  for (const int width : {32, 128, 256}) {
    std::vector<float> identity(static_cast<size_t>(width) * width);
    for (int index = 0; index < width; ++index) identity[index * width + index] = 1;
    hadamard_transform(identity, width);
    for (unsigned index = 0; index < identity.size(); ++index) {
      const double sign = std::popcount(index / width & index % width) % 2 == 0 ? 1 : -1;
      ASSERT_NEAR(identity[index], sign / std::sqrt(width), 1e-7);
    }
  }
}

TEST(Trellis, EveryRateAndCodebookEqualsExLlama) {
  const auto path = shared_path("fixtures/expected/exl3-trellis-vectors.safetensors");
  SKIP_UNLESS_PRESENT(path);
  const SafetensorsFile vectors(path);
  int case_count = 0;
  for (const Codebook codebook : {Codebook::three_instruction, Codebook::mcg, Codebook::mul1}) {
    for (int half_bits = 0; half_bits < 20; ++half_bits) {
      if (!is_trellis_rate(half_bits, codebook)) continue;
      ++case_count;
      const std::string stem = std::string(codebook_name(codebook)) + "." + std::to_string(half_bits / 2) +
                               (half_bits % 2 == 1 ? ".5." : ".");
      const Safetensor& trellis = vectors.at(stem + "trellis");
      Matrix matrix{.type = TensorType::exl3,
                    .outputs = 16 * static_cast<int>(trellis.shape[1]),
                    .inputs = 16 * static_cast<int>(trellis.shape[0]),
                    .bytes = trellis.bytes,
                    .half_bits = half_bits,
                    .codebook = codebook};
      ASSERT_TRUE(decode_trellis(matrix) == vectors.floats(stem + "inner")) << stem;
      if (half_bits % 2 == 1) continue;

      matrix.input_scales = vectors.floats(stem + "suh");
      matrix.output_scales = vectors.floats(stem + "svh");
      const std::vector<float> weights = decode_matrix(matrix);
      const std::vector<float> inputs = vectors.floats(stem + "x");
      const std::vector<float> outputs = vectors.floats(stem + "y");
      double error = 0;
      double energy = 0;
      for (int output = 0; output < matrix.outputs; ++output) {
        double sum = 0;
        for (int input = 0; input < matrix.inputs; ++input)
          sum += inputs[input] * weights[output * matrix.inputs + input];
        error += std::pow(sum - outputs[output], 2);
        energy += sum * sum;
      }
      // ExLlamaV3's own kernels stray by up to 1%.
      EXPECT_LT(std::sqrt(error / energy), 0.01) << stem;
    }
  }
  EXPECT_EQ(case_count, 27);
}

TEST(Synthetic, BytesFollowTheirDefinitionFromAnyOffset) {
  for (const TensorType type : block_types()) {
    const Matrix matrix{.type = type, .outputs = 8, .inputs = 256, .synthetic = synthetic_blocks(type, 0.01F, 7)};
    const SyntheticBytes& recipe = *matrix.synthetic;
    for (uint64_t trial = 0; trial < 30; ++trial) {
      const size_t offset = random_bits(1, trial) % 100;
      std::vector<std::byte> bytes(random_bits(2, trial) % (trial < 15 ? 12 : 300));
      read_bytes(matrix, offset, bytes);
      for (size_t index = offset; index < offset + bytes.size(); ++index) {
        const size_t phase = index % recipe.keep.size();
        ASSERT_EQ(std::to_integer<uint64_t>(bytes[index - offset]),
                  (random_bits(7, index / 8) >> index % 8 * 8 & recipe.keep[phase]) | recipe.force[phase]);
      }
    }
  }
}

TEST(Synthetic, EveryTypeIsCentredAndScaled) {
  for (const TensorType type : block_types()) {
    for (const float rms : {0.001F, 0.1F}) {
      const auto weights =
          decode_matrix({.type = type, .outputs = 8, .inputs = 4096, .synthetic = synthetic_blocks(type, rms, 3)});
      double sum = 0;
      double energy = 0;
      for (const double weight : weights) {
        sum += weight / 32768;
        energy += weight * weight / 32768;
      }
      EXPECT_LT(std::abs(sum), 0.08 * rms) << tensor_type_name(type);
      // Plain numbers are scaled by whole powers of two.
      EXPECT_LT(std::abs(std::log2(std::sqrt(energy) / rms)), 0.55) << tensor_type_name(type);
    }
  }
}

}  // namespace
}  // namespace pergola::testing
