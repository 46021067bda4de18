#include <gmock/gmock.h>

#include <numeric>

#include "backend/footprint.h"
#include "backend/harness.h"

namespace pergola::testing {
namespace {

using ::testing::Each;

class Memory : public BackendTest {};

TEST_P(Memory, WorkspaceTakesItsFootprint) {
  const WorkspaceShape shape = small_shape();
  const auto backend = make_backend({.kind = kind()});
  backend->reserve(footprint(kind(), shape), shape);
  EXPECT_EQ(backend->allocated_bytes(), footprint(kind(), shape));
  EXPECT_ANY_THROW(backend->allocate(1));
}

TEST_P(Memory, AllocationsAreZeroedAndRoundedUp) {
  Rig rig(kind(), small_shape());
  const size_t before = rig->allocated_bytes();
  const auto* memory = reinterpret_cast<const float*>(rig->allocate(1500));
  EXPECT_EQ(rig->allocated_bytes() - before, 2 * allocation_alignment);
  EXPECT_THAT(rig.download(memory, 375), Each(0.0F));
}

TEST_P(Memory, CopiesAndClears) {
  Rig rig(kind(), small_shape());
  std::vector<float> values = random_values(1000, 1);
  std::byte* target = rig->allocate(4000);
  rig->copy(target, reinterpret_cast<const std::byte*>(rig.upload(values)), 4000);
  rig->clear(target + 400, 800);
  std::fill(values.begin() + 100, values.begin() + 300, 0.0F);
  EXPECT_EQ(rig.download(reinterpret_cast<const float*>(target), 1000), values);
}

TEST_P(Memory, ManyPiecesMakeTheRoundTrip) {
  Rig rig(kind(), small_shape());
  std::vector<float> values(13'000'001);
  std::iota(values.begin(), values.end(), 0.0F);
  EXPECT_TRUE(rig.download(rig.upload(values), values.size()) == values);
}

ON_EVERY_BACKEND(Memory);

}  // namespace
}  // namespace pergola::testing
