// With PERGOLA_TEST_INSTRUCTIONS=avx2 or baseline, the CPU's tests run the kernels that older processors get.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cstdlib>
#include <string_view>

namespace pergola::testing {
namespace {

class InstructionSets : public ::testing::Environment {
  void SetUp() override {
    const char* name = std::getenv("PERGOLA_TEST_INSTRUCTIONS");  // NOLINT(concurrency-mt-unsafe)
    // Better targets have lower bits.
    if (name != nullptr) hwy::DisableTargets((std::string_view(name) == "avx2" ? HWY_AVX2 : HWY_SSE2) - 1);
  }
};

const auto* const environment = ::testing::AddGlobalTestEnvironment(new InstructionSets);

}  // namespace
}  // namespace pergola::testing
