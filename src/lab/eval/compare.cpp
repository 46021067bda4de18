#include "lab/eval/compare.h"

#include <fmt/format.h>

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "lab/statistics.h"

namespace pergola::lab {
namespace {

constexpr double noise_level = 0.05;

Json verdict(std::string_view test, std::string_view outcome, const std::string& note) {
  return {{"test", test}, {"outcome", outcome}, {"note", fmt::format("{}: {}", outcome, note)}};
}

// Trials pair up by their names, under one seed.
std::map<std::string, Field> trials_of(const Json& rows, std::string_view suite) {
  std::map<std::string, Field> trials;
  for (const Field& row : Field(rows).items()) {
    if (row["test"].text() != suite || !row["item"] || row["error"]) continue;
    trials.emplace(fmt::format("{} {}", row["seed"].integer(0), row["item"].text()), row);
  }
  return trials;
}

Json compare_trials(const Json& first, const Json& second, std::string_view suite) {
  const std::map<std::string, Field> others = trials_of(second, suite);
  int count = 0;
  int same_replies = 0;
  int only_first = 0;
  int only_second = 0;
  for (const auto& [key, ours] : trials_of(first, suite)) {
    if (!others.contains(key)) continue;
    const Field& theirs = others.at(key);
    ++count;
    same_replies += ours["reply_id"].text() == theirs["reply_id"].text() ? 1 : 0;
    const bool passed = ours["outcome"].text() == "passed";
    if (passed != (theirs["outcome"].text() == "passed")) ++(passed ? only_first : only_second);
  }
  if (count == 0) return nullptr;
  if (same_replies == count && only_first + only_second == 0) {
    Json row = verdict(suite, "equal", fmt::format("every reply is the same ({})", count));
    row.update({{"value", 0}, {"unit", "points"}});
    return row;
  }
  const double chance = chance_of_split(only_first, only_second);
  const Interval difference = paired_share_interval(only_first, only_second, count);
  Json row = verdict(suite,
                     chance >= noise_level      ? "within noise"
                     : only_first > only_second ? "better"
                                                : "worse",
                     fmt::format("of {} pairs it won {} and lost {} (p = {:.2g}); {} replies are the same", count,
                                 only_first, only_second, chance, same_replies));
  row.update({{"value", 100 * difference.value},
              {"unit", "points"},
              {"low", 100 * difference.low},
              {"high", 100 * difference.high},
              {"p", chance}});
  return row;
}

Field perplexity_of(const Json& rows) {
  for (const Field& row : Field(rows).items()) {
    if (row["block_losses"]) return row;
  }
  return {};
}

Json compare_perplexities(const Field& first, const Field& second) {
  if (!first || !second) return nullptr;
  const std::vector<Field> ours = first["block_losses"].items();
  const std::vector<Field> theirs = second["block_losses"].items();
  if (first["text_id"].text() != second["text_id"].text() || ours.size() != theirs.size() || ours.size() < 2) {
    return verdict("perplexity", "skipped", "a pair needs one text of at least 65 tokens, in one vocabulary");
  }
  std::vector<double> differences;
  for (size_t block = 0; block < ours.size(); ++block) {
    differences.push_back(ours[block].number(-1, 1e30) - theirs[block].number(-1, 1e30));
  }
  const Interval difference = mean_interval(differences);
  const bool equal = difference.low == 0 && difference.high == 0;
  Json row = verdict(
      "perplexity",
      equal                         ? "equal"
      : !difference.excludes_zero() ? "within noise"
      : difference.value < 0        ? "better"
                                    : "worse",
      fmt::format("{:.5g} against {:.5g}", first["value"].number(0, INFINITY), second["value"].number(0, INFINITY)));
  row.update({{"value", 100 * std::expm1(difference.value)},
              {"unit", "%"},
              {"low", 100 * std::expm1(difference.low)},
              {"high", 100 * std::expm1(difference.high)}});
  return row;
}

}  // namespace

Json last_evaluation(const Json& rows) {
  Json kept = Json::array();
  for (const Json& row : rows) {
    if (row["command"] != "eval") continue;
    if (!kept.empty() && kept.back()["run_id"] != row["run_id"]) kept.clear();
    kept.push_back(row);
  }
  return kept;
}

bool compare_evaluations(const Json& first, const Json& second, Results& results) {
  if (first.empty() || second.empty()) fail("there is no evaluation to compare");
  for (const Json* rows : {&first, &second}) {
    if (Field(rows->front())["temperature"].number(0, 100) != 0) fail("a comparison needs runs at temperature 0");
  }
  const std::string name =
      fmt::format("{} against {}", Field(first.front())["run"].text(), Field(second.front())["run"].text());
  results.begin_run("compare", {{"run", name}});
  std::vector<Json> rows{compare_perplexities(perplexity_of(first), perplexity_of(second))};
  for (const char* suite : {"tasks", "python", "needles", "loops"})
    rows.push_back(compare_trials(first, second, suite));
  std::erase(rows, nullptr);
  for (const Json& row : rows) results.add(row);
  if (rows.empty())
    results.add(
        {{"test", "pairs"}, {"error", "the runs have no trial in common: give both the same suites and --seed"}});
  return !rows.empty();
}

}  // namespace pergola::lab
