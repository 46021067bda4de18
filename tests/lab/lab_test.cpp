#include <gmock/gmock.h>

#include <set>

#include "core/error.h"
#include "lab/bench/bench.h"
#include "lab/dice.h"
#include "lab/eval/trial.h"
#include "lab/statistics.h"

namespace pergola::lab {
namespace {

TEST(Statistics, IntervalsAreThoseOfTheTables) {
  const Interval few = mean_interval(std::vector<double>{1, 2, 3, 4, 5});
  EXPECT_NEAR(few.high, 3 + 2.776 * 0.70711, 1e-3);
  std::vector<double> values(16, 1);
  std::fill_n(values.begin(), 8, -1);
  EXPECT_NEAR(mean_interval(values).high, 2.1314 * 0.25820, 1e-3);
  // Newcombe's example of 1998.
  EXPECT_NEAR(share_interval(81, 263).low, 0.2553, 1e-4);
  EXPECT_NEAR(share_interval(81, 263).high, 0.3662, 1e-4);
  EXPECT_NEAR(chance_of_split(1, 9), 22.0 / 1024, 1e-12);
  EXPECT_EQ(chance_of_split(0, 0), 1);
  EXPECT_EQ(median({9, 1, 4, 2}), 3);
}

TEST(Statistics, EqualModelsAreSeldomToldApart) {
  Dice dice(1, 0);
  int alarms = 0;
  int misses = 0;
  for (int run = 0; run < 1000; ++run) {
    int only_first = 0;
    int only_second = 0;
    for (int pair = 0; pair < 100; ++pair) {
      const int face = dice.between(0, 9);
      only_first += face == 0 ? 1 : 0;
      only_second += face == 1 ? 1 : 0;
    }
    alarms += chance_of_split(only_first, only_second) < 0.05 ? 1 : 0;
    misses += paired_share_interval(only_first, only_second, 100).excludes_zero() ? 1 : 0;
  }
  EXPECT_THAT(alarms, testing::AllOf(testing::Gt(5), testing::Le(50)));
  EXPECT_THAT(misses, testing::AllOf(testing::Gt(20), testing::Le(60)));
}

Answer paced(double start, double interval, int count) {
  Answer answer;
  for (int index = 0; index < count; ++index)
    answer.arrivals.push_back({start + index * interval, 2.0 * index + 1, index});
  return answer;
}

TEST(SteadyState, CountsOnlyWhileAllStreamsRun) {
  Answer early = paced(10, 0.5, 21);
  early.arrivals.insert(early.arrivals.begin(), {9.999, -100, -50});
  const SteadyState state = steady_state({early, paced(12, 0.5, 41)});
  EXPECT_DOUBLE_EQ(state.tokens_per_second, 8);
  EXPECT_DOUBLE_EQ(state.seconds / state.rounds, 0.5);
  EXPECT_THROW(steady_state({paced(0, 1, 5), paced(5, 1, 5)}), Error);
}

TEST(Checks, FindTheNumberThatAReplyConcludesWith) {
  for (const char* reply : {"1234", "Answer: 1,234.", "**Answer:** 1234\nCheck: 5", "ANSWER:\n$$\n\\boxed{1{,}234}\n$$",
                            "1200 + 34 = 1234.00\r\n\r\n"}) {
    EXPECT_TRUE(ends_with_number(reply, 1234)) << reply;
  }
  for (const char* reply : {"", "11234", "1234.5", "-1234", "1234 or 5", "1234\nAnswer: 7", "Answer:"}) {
    EXPECT_FALSE(ends_with_number(reply, 1234)) << reply;
  }
  EXPECT_TRUE(ends_with_number("Answer: −5", -5));
}

TEST(Checks, TakeOneChoiceAndWholeJson) {
  const std::vector<std::string> choices{"tin", "lead"};
  EXPECT_TRUE(ends_with_choice("Not lead.\nAnswer: **Tin**.", "tin", choices));
  EXPECT_FALSE(ends_with_choice("Answer: tin or lead", "tin", choices));
  EXPECT_FALSE(ends_with_choice("Answer: platinum", "tin", choices));
  EXPECT_TRUE(same_json(code_of("Here:\n```json\n{\"b\": [1], \"a\": true}\n```\nDone."), R"({"a":true,"b":[1]})"));
  EXPECT_FALSE(same_json(R"({"a":"1"})", R"({"a":1})"));
  EXPECT_FALSE(same_json("{", "{}"));
}

TEST(Checks, TellLoopsFromProse) {
  std::string varied;
  for (int word = 0; word < 600; ++word) varied += "w" + std::to_string(word) + " ";
  const std::string window = "a b c d e f g h i j k l ";
  EXPECT_FALSE(measure_repetition(window + varied + window).is_loop());
  EXPECT_TRUE(measure_repetition(window + varied + window + window).is_loop());
  EXPECT_FALSE(measure_repetition(varied + varied.substr(0, 500)).is_loop());
  EXPECT_TRUE(measure_repetition(varied + varied.substr(0, 1000)).is_loop());
  EXPECT_TRUE(measure_repetition(std::string(1000, '!')).is_loop());
}

TEST(Tasks, DifferFromEachOtherAndFollowTheSeed) {
  const auto prompts = [](uint64_t seed) {
    std::vector<std::string> all;
    for (const Trial& trial : make_tasks(task_groups, 60, seed)) all.push_back(trial.prompt);
    return all;
  };
  const std::vector<std::string> first = prompts(1);
  EXPECT_EQ(std::set(first.begin(), first.end()).size(), first.size());
  EXPECT_EQ(first, prompts(1));
  EXPECT_NE(first, prompts(2));
  for (const Trial& trial : make_tasks(task_groups, 60, 1)) EXPECT_FALSE(trial.check({.content = "I do not know."}));
}

}  // namespace
}  // namespace pergola::lab
