#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include "lab/dice.h"
#include "lab/eval/sandbox.h"
#include "lab/eval/trial.h"

namespace pergola::lab {
namespace {

using Numbers = std::vector<int>;

// A step from a list to a list. A task is a few in a row, so that no model has seen it.
struct Stage {
  const char* wording;  // The parameter goes in its braces.
  Numbers (*apply)(Numbers values, int parameter);
};

constexpr std::array<Stage, 8> stages{{
    {"remove the multiples of {}",
     [](Numbers values, int divisor) {
       std::erase_if(values, [&](int value) { return value % divisor == 0; });
       return values;
     }},
    {"multiply every odd number by {}",
     [](Numbers values, int factor) {
       for (int& value : values) value *= value % 2 == 0 ? 1 : factor;
       return values;
     }},
    {"keep only the first occurrence of each number",
     [](Numbers values, int) {
       std::set<int> seen;
       Numbers kept;
       std::ranges::copy_if(values, std::back_inserter(kept), [&](int value) { return seen.insert(value).second; });
       return kept;
     }},
    {"sort by the remainder of division by {}, and equal remainders by value",
     [](Numbers values, int divisor) {
       std::ranges::sort(values, {}, [&](int value) { return std::pair(value % divisor, value); });
       return values;
     }},
    {"replace each number with the sum of it and all before it",
     [](Numbers values, int) {
       for (size_t index = 1; index < values.size(); ++index) values[index] += values[index - 1];
       return values;
     }},
    {"move the first number to the end, {} times (an empty list stays empty)",
     [](Numbers values, int times) {
       if (!values.empty()) std::ranges::rotate(values, values.begin() + times % std::ssize(values));
       return values;
     }},
    {"reverse each block of {} numbers, and a shorter last block too",
     [](Numbers values, int size) {
       for (ptrdiff_t at = 0; at < std::ssize(values); at += size) {
         std::reverse(values.begin() + at, values.begin() + std::min(at + size, std::ssize(values)));
       }
       return values;
     }},
    {"keep the last {} numbers, or all if there are fewer",
     [](Numbers values, int count) {
       return Numbers(values.end() - std::min<ptrdiff_t>(count, std::ssize(values)), values.end());
     }},
}};

Trial python_task(Dice& dice, int stage_count) {
  std::vector<Numbers> lists;
  for (const int size : {0, 1, 5, 9, 14, 20}) {
    for (int& value : lists.emplace_back(size)) value = dice.between(0, 30);
  }
  const std::string driver = fmt::format("\nprint()\nprint([list(solve(values)) for values in {}])\n", lists);
  std::vector<std::string> steps;
  const auto order = dice.shuffled(stages);
  for (int index = 0; index < stage_count; ++index) {
    const int parameter = dice.between(2, 7);
    steps.push_back(fmt::format(fmt::runtime(order[index].wording), parameter));
    for (Numbers& list : lists) list = order[index].apply(list, parameter);
  }
  const std::string expected = fmt::format("{}", lists);
  // The answers never enter the sandbox.
  const auto check = [=](const Answer& answer) {
    const std::optional<std::string> output = run_sandboxed(std::string(code_of(answer.content)) + driver);
    return output && output->ends_with("\n" + expected + "\n");
  };
  return {
      .prompt = fmt::format("Write a Python function solve(values) that takes a list of whole numbers and returns a "
                            "list. It must {}. Give only the function, in one code block.",
                            fmt::join(steps, "; then ")),
      .expected = expected,
      .check = check};
}

}  // namespace

std::vector<Trial> make_python_tasks(int count, uint64_t seed) {
  std::vector<Trial> trials;
  for (int index = 0; index < count; ++index) {
    Dice dice(random_bits(seed, task_groups.size()), index);
    trials.push_back(python_task(dice, 2 + index % 3));
    trials.back().name = fmt::format("python {}", index + 1);
  }
  return trials;
}

}  // namespace pergola::lab
