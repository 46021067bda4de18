#include "lab/bench/bench.h"

#include <fmt/format.h>

#include <memory>

#include "cli/command.h"
#include "cli/options/lab_options.h"
#include "core/strings.h"

namespace pergola {
namespace {

using lab::BenchCase;
using Kind = BenchCase::Kind;

constexpr size_t max_cases = 100000;
constexpr int default_turn_tokens = 40;

struct BenchOptions {
  Sweep sweep;
  lab::OutputSettings output;
  lab::BenchSettings bench;
  std::vector<int> prompts, outputs, depths, streams, draft_depths, tree_rows, turns, tools;
  std::vector<lab::Workload> workloads;
  std::vector<lab::Shape> shapes;
};

template <typename Value>
std::vector<Value> or_else(const std::vector<Value>& given, Value fallback) {
  return given.empty() ? std::vector{fallback} : given;
}

// Each case once for each value; as it is if there are none.
template <typename Field, typename Value>
void multiply(std::vector<BenchCase>& cases, Field BenchCase::* field, const std::vector<Value>& values) {
  if (values.empty()) return;
  if (cases.size() * values.size() > max_cases) fail("the sweep has more than {} rows", max_cases);
  for (const BenchCase& partial : std::exchange(cases, {})) {
    for (const Value& value : values) cases.emplace_back(partial).*field = value;
  }
}

// One word of a row's name, such as "d4096" or "mtp0-4".
void apply_word(std::vector<BenchCase>& cases, std::string_view word) {
  const std::string_view name = word.substr(0, word.find_first_of("0123456789"));
  const auto sweep = [&](auto field, int least, int most) {
    multiply(cases, field, parse_numbers(word.substr(name.size()), least, most));
  };
  const Kind kind = cases.front().kind;
  if (name == "r") return sweep(&BenchCase::repetitions, 1, lab::max_repetitions);
  if (name == "d" && kind != Kind::tools) return sweep(&BenchCase::depth, 0, lab::max_bench_tokens);
  if (kind != Kind::decode) fail("'{}' does not go with {}", word, lab::case_name(cases.front()));
  if (name == "x") return sweep(&BenchCase::streams, 1, lab::max_streams);
  if (name == "mtp") return sweep(&BenchCase::draft_depth, 0, max_tree_rows - 1);
  if (name == "rows") return sweep(&BenchCase::tree_rows, 1, max_tree_rows);
  const size_t choice =
      parse_choice(word, {"prose", "code", "edit", "plain", "tools", "schema", "dN", "xN", "mtpN", "rowsN", "rN"});
  if (choice < 3) return multiply(cases, &BenchCase::workload, std::vector{static_cast<lab::Workload>(choice)});
  multiply(cases, &BenchCase::shape, std::vector{static_cast<lab::Shape>(choice - 3)});
}

std::vector<BenchCase> parse_test(const std::string& typed) {
  std::string text = lower_case(typed);
  std::ranges::replace(text, '@', ' ');
  std::vector<BenchCase> cases;
  for (const std::string_view word : split(text, ' ')) {
    if (word.empty()) continue;
    if (!cases.empty()) {
      apply_word(cases, word);
      continue;
    }
    const std::string_view name = word.substr(0, word.find_first_of("0123456789"));
    const auto kind = static_cast<Kind>(parse_choice(name, {"pp", "tg", "turn", "tools"}));
    cases.push_back({.kind = kind});
    const int most = kind == Kind::tools ? lab::max_tools : lab::max_bench_tokens;
    multiply(cases, &BenchCase::count, parse_numbers(word.substr(name.size()), 1, most));
  }
  if (cases.empty()) fail("expected a row's name, such as pp512 or 'tg128 @ d4096'");
  return cases;
}

// As in llama-bench, -p and -n each have a default, and 0 turns one off. Naming a row turns both defaults off.
std::vector<BenchCase> cases_from_flags(const BenchOptions& given) {
  const bool named = !given.bench.cases.empty() || !given.turns.empty() || !given.tools.empty();
  const bool shapes_decoding = !given.streams.empty() || !given.draft_depths.empty() || !given.tree_rows.empty() ||
                               !given.workloads.empty() || !given.shapes.empty();
  const bool defaults = !named || !given.depths.empty();
  const auto start = [](Kind kind, int depth, std::vector<int> counts) {
    std::erase(counts, 0);
    std::vector<BenchCase> cases(counts.empty() ? 0 : 1, {.kind = kind, .depth = depth});
    multiply(cases, &BenchCase::count, counts);
    return cases;
  };
  std::vector<BenchCase> all;
  const auto add = [&](const std::vector<BenchCase>& cases) {
    all.insert(all.end(), cases.begin(), cases.end());
    if (all.size() > max_cases) fail("the sweep has more than {} rows", max_cases);
  };
  for (const int depth : or_else(given.depths, 0)) {
    add(start(Kind::prefill, depth, or_else(given.prompts, defaults ? 512 : 0)));
    std::vector<BenchCase> cases =
        start(Kind::decode, depth, or_else(given.outputs, defaults || shapes_decoding ? 128 : 0));
    multiply(cases, &BenchCase::workload, given.workloads);
    multiply(cases, &BenchCase::shape, given.shapes);
    multiply(cases, &BenchCase::streams, given.streams);
    multiply(cases, &BenchCase::draft_depth, given.draft_depths);
    multiply(cases, &BenchCase::tree_rows, given.tree_rows);
    add(cases);
  }
  for (const int depth : given.turns) add(start(Kind::turn, depth, {default_turn_tokens}));
  add(start(Kind::tools, 0, given.tools));
  return all;
}

template <typename Value>
Setter choices_into(std::vector<Value>& target, const std::vector<std::string_view>& names) {
  return [&](const std::string& text) { target.push_back(static_cast<Value>(parse_choice(text, names))); };
}

void declare_tests(Options& options, BenchOptions& given) {
  const auto numbers = [&](std::string_view names, std::string help, std::vector<int>& target, int least, int most) {
    options.add(names, "N", std::move(help), numbers_into(target, least, most));
  };
  options.group("Tests; repeat any option to sweep it, and write numbers as 1,2,4 or 0-8 or 0-64K+8K or 1-32*2");
  numbers("--n-prompt,-p", "Prompt tokens to read (512); 0 is none", given.prompts, 0, lab::max_bench_tokens);
  numbers("--n-gen,-n", "Tokens to decode (128); 0 is none", given.outputs, 0, lab::max_bench_tokens);
  numbers("--n-depth,-d", "Tokens already in the context (0)", given.depths, 0, lab::max_bench_tokens);
  numbers("--streams", "Requests that decode at once (1)", given.streams, 1, lab::max_streams);
  numbers("--mtp-depth", "Draft so many tokens with the MTP head in every round", given.draft_depths, 0,
          max_tree_rows - 1);
  numbers("--rows", "Verify a tree of so many rows in every round", given.tree_rows, 1, max_tree_rows);
  options
      .add("--workload", "prose|code|edit", "What the model is asked to write (prose)",
           choices_into(given.workloads, lab::workload_names))
      .list = true;
  options
      .add("--shape", "plain|tools|schema", "Decode freely, in a tool call or under a JSON schema (plain)",
           choices_into(given.shapes, lab::shape_names))
      .list = true;
  numbers("--turn", "Time the first token of a turn of 40 tokens after so many cached ones", given.turns, 0,
          lab::max_bench_tokens);
  numbers("--tools", "Time what so many tools add before the prefill", given.tools, 1, lab::max_tools);
  options
      .add("--test", "NAME", "A row by its name, such as 'tg128 @ d4096 x8' or 'tg64 mtp0-4'",
           [&cases = given.bench.cases](const std::string& text) {
             std::ranges::copy(parse_test(text), std::back_inserter(cases));
           })
      .list = true;

  lab::BenchSettings& bench = given.bench;
  options.group("Method");
  options.add("--repetitions,-r", "N", "Timed runs of each test (5)",
              integer_into(bench.repetitions, 1, lab::max_repetitions));
  declare_sampling_options(options, bench.sampling);
}

int bench(BenchOptions& given) {
  std::vector<BenchCase>& cases = given.bench.cases;
  const std::vector<BenchCase> from_flags = cases_from_flags(given);
  cases.insert(cases.begin(), from_flags.begin(), from_flags.end());
  if (cases.empty()) fail("there is nothing to measure: -p and -n are both 0");
  std::vector<lab::TargetSettings> targets = given.sweep.targets();
  if (!given.output.shown.empty() && !given.sweep.names_target()) targets.clear();
  const int streams = std::ranges::max(cases, {}, &BenchCase::streams).streams;
  for (lab::TargetSettings& target : targets) {
    locate_target(target);
    int& slots = target.model.engine.slot_count;
    if (slots == 0 && streams > 1) slots = std::min(streams, max_slots);
  }

  lab::Results results(given.output);
  return measure_each(targets, results,
                      [&](const auto& target) { return lab::run_bench(target, given.bench, results); });
}

}  // namespace

Action declare_bench(Options& options) {
  const auto given = std::make_shared<BenchOptions>();
  declare_tests(options, *given);
  given->sweep.declare(options);
  declare_output_options(options, given->output);
  return [given] { return bench(*given); };
}

}  // namespace pergola
