#include "core/thread_pool.h"

#include <gmock/gmock.h>

#include <atomic>
#include <chrono>
#include <latch>
#include <stdexcept>
#include <thread>
#include <vector>

namespace pergola {
namespace {

TEST(ThreadPool, VisitsEachIndexOnceWithMoreThreadsThanCores) {
  ThreadPool pool(static_cast<int>(std::thread::hardware_concurrency()) + 3);
  for (size_t loop = 0; loop < 2000; ++loop) {
    std::vector<int> visits(loop % 37);
    std::vector<std::atomic<int>> users(pool.thread_count());
    pool.for_each(visits.size(), [&](size_t index, int thread) {
      visits[index] += ++users.at(thread);
      --users.at(thread);
    });
    ASSERT_THAT(visits, ::testing::Each(1));
  }
}

TEST(ThreadPool, WakesSleepingWorkersAndWaitsForSlowOnes) {
  ThreadPool pool(3);
  for (int loop = 0; loop < 3; ++loop) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    std::latch all_started(3);
    std::atomic<int> finished = 0;
    pool.for_each(3, [&](size_t, int thread) {
      all_started.arrive_and_wait();
      std::this_thread::sleep_for(std::chrono::milliseconds(5 * thread));
      ++finished;
    });
    EXPECT_EQ(finished, 3);
  }
}

TEST(ThreadPool, RethrowsAndStaysUsable) {
  ThreadPool pool(2);
  std::atomic<int> calls = 0;
  const auto failing = [&](size_t index, int) {
    ++calls;
    if (index % 3 == 1) throw std::runtime_error("a body failed");
  };
  EXPECT_THROW(pool.for_each(20, failing), std::runtime_error);
  EXPECT_EQ(calls, 20);
  pool.for_each(5, [&](size_t, int) { ++calls; });
  EXPECT_EQ(calls, 25);
}

TEST(ThreadPool, DefaultsToNoMoreThreadsThanProcessors) {
  const ThreadPool pool;
  EXPECT_GE(pool.thread_count(), 1);
  EXPECT_LE(pool.thread_count(), std::thread::hardware_concurrency());
}

}  // namespace
}  // namespace pergola
