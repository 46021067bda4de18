// What passes between back ends: parts of a sum, marks, and weights from host memory.
#include <gmock/gmock.h>

#include <chrono>
#include <cstring>

#include "backend/bandwidth.h"
#include "backend/footprint.h"
#include "backend/harness.h"
#include "core/error.h"

namespace pergola::testing {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class Exchange : public BackendTest {};

// A back end that adds the product of a matrix of its own to a sum.
struct Member {
  Member(DeviceKind kind, const WorkspaceShape& shape, size_t value_count, uint64_t seed)
      : rig(kind, shape, size_t{8} << 20),
        matrix(random_matrix({}, shape.config.hidden_size, shape.config.hidden_size, seed)),
        projection(rig.load({matrix})),
        ones(rig.upload(std::vector<float>(shape.config.hidden_size, 1))),
        part(reinterpret_cast<uint16_t*>(rig->allocate(sizeof(uint16_t) * value_count))) {}

  Rig rig;
  OwnedMatrix matrix;
  const Projection& projection;
  const float* ones;
  uint16_t* part;
  uint16_t* host_part = nullptr;
};

// More members than one kernel adds, the last on the CPU, and a width that ends inside a group.
TEST_P(Exchange, EveryMemberGetsTheSameSum) {
  constexpr int member_count = 5;
  constexpr int hidden = 320;
  WorkspaceShape shape = small_shape();
  shape.config.hidden_size = hidden;
  for (const auto& [step_kind, rows] :
       {std::pair(StepKind::decode, 1), {StepKind::decode, 19}, {StepKind::prefill, 130}}) {
    const std::vector<float> embeddings = random_values(static_cast<size_t>(rows) * hidden, 9);
    const PlainStep plain(step_kind, rows);
    std::vector<double> expected = widen(embeddings);
    std::vector<std::unique_ptr<Member>> members;
    for (int index = 0; index < member_count; ++index) {
      const DeviceKind own_kind = index + 1 < member_count ? kind() : DeviceKind::cpu;
      Member& member = *members.emplace_back(std::make_unique<Member>(own_kind, shape, embeddings.size(), index));
      member.host_part = reinterpret_cast<uint16_t*>(members[0]->rig->allocate_host(2 * embeddings.size()));
      member.rig.run(plain.step, embeddings, [&] {
        member.rig->embed();
        member.rig->normalize(nullptr, member.ones, member.projection);
        member.rig->project(member.projection);
        member.rig->share(&member.projection, member.part, member.host_part);
      });
      std::ranges::transform(expected, member.rig.expected_products(member.matrix, embeddings), expected.begin(),
                             std::plus());
    }

    std::vector<float> first_sum;
    for (const auto& reader : members) {
      std::vector<const uint16_t*> parts;
      for (const auto& owner : members) {
        reader->rig->await(owner->rig->mark());
        const bool is_direct = reader->rig->reaches({.kind = owner == members.back() ? DeviceKind::cpu : kind()});
        parts.push_back(is_direct ? owner->part : owner->host_part);
      }
      reader->rig.run(plain.step, embeddings, [&] {
        reader->rig->embed();
        reader->rig->gather(parts);
        reader->rig->emit(nullptr);
      });
      const std::span<const float> sum = reader->rig->emitted();
      if (first_sum.empty()) first_sum.assign(sum.begin(), sum.end());
      EXPECT_TRUE(std::ranges::equal(sum, first_sum)) << rows;
    }
    EXPECT_LT(worst_row_error(first_sum, expected, hidden), 0.002) << rows;
  }
}

TEST_P(Exchange, LogicalDevicesArePeersUnlessThatIsForbidden) {
  Rig rig(kind(), small_shape());
  EXPECT_TRUE(rig->reaches({.kind = kind()}));
  EXPECT_FALSE(rig->reaches({.kind = kind(), .peer_access = false}));
  if (on_gpu()) {
    EXPECT_GT(cuda::measure_link({.kind = kind()}), 1e8);
  }
}

TEST_P(Exchange, RewoundMemoryIsZeroAndTakesFetchedBytes) {
  Rig rig(kind(), small_shape());
  const std::vector<float> values = random_values(3000, 1);
  const size_t bytes = sizeof(float) * values.size();
  const size_t start = rig->allocated_bytes();
  float* place = rig.upload(values);
  rig->rewind(start);
  std::byte* again = rig->allocate(bytes);
  ASSERT_EQ(again, reinterpret_cast<std::byte*>(place));
  EXPECT_THAT(rig.download(place, values.size()), Each(0.0F));

  std::byte* home = rig->allocate_host(bytes);
  std::memcpy(home, values.data(), bytes);
  rig->await(rig->fetch(again, {home, bytes}));
  EXPECT_EQ(rig.download(place, values.size()), values);
}

TEST_P(Exchange, AGpuRefusesAnotherDevicesMemory) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU's devices have one memory";
  Member own(kind(), small_shape(), 256, 1);
  Member other(kind(), small_shape(), 256, 2);
  const auto expect_refusal = [&](const std::function<void()>& ops) {
    EXPECT_THAT([&] { own.rig.run(PlainStep(StepKind::decode, 1).step, std::vector<float>(256), ops); },
                ThrowsMessage<DeviceError>(HasSubstr("another device's memory")));
  };
  expect_refusal([&] { own.rig->normalize(nullptr, other.ones, own.projection); });
  expect_refusal([&] { own.rig->project(other.projection); });
  expect_refusal([&] { own.rig->clear(reinterpret_cast<std::byte*>(other.part), 2); });
}

// The stall is real: the awaited device has many times more to fetch than the deadline allows.
TEST_P(Exchange, AWaitForAnotherGpuEndsAtItsDeadline) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU has no queue";
  constexpr double deadline = 0.05;
  constexpr size_t bytes = size_t{128} << 20;
  const auto waiter = make_backend({.kind = kind(), .deadline_seconds = deadline});
  Rig busy(kind(), small_shape());
  std::byte* place = busy->allocate(bytes);
  const std::byte* home = busy->allocate_host(bytes);
  for (int count = 0; count < 200; ++count) busy->await(busy->fetch(place, {home, bytes}));
  waiter->await(busy->mark());
  waiter->mark();
  const auto start = std::chrono::steady_clock::now();
  EXPECT_THAT([&] { waiter->wait(); }, ThrowsMessage<DeviceError>(HasSubstr("deadline")));
  EXPECT_LT(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(), 3 * deadline);
  busy->wait();
}

ON_EVERY_BACKEND(Exchange);

}  // namespace
}  // namespace pergola::testing
