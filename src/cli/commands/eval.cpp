#include "lab/eval/eval.h"

#include <memory>

#include "cli/command.h"
#include "cli/options/lab_options.h"
#include "core/strings.h"

namespace pergola {
namespace {

using lab::Suite;

constexpr int max_needle_tokens = 1 << 21;

struct EvalOptions {
  Sweep sweep;
  lab::OutputSettings output;
  lab::EvalSettings eval;
  std::string against;
};

// A group of tasks may be named as if it were a suite.
void add_suite(lab::EvalSettings& eval, const std::string& text) {
  std::vector<std::string_view> names = lab::suite_names;
  names.insert(names.end(), lab::task_groups.begin(), lab::task_groups.end());
  const size_t choice = parse_choice(text, names);
  const Suite suite = choice < lab::suite_names.size() ? static_cast<Suite>(choice) : Suite::tasks;
  eval.suites.insert(suite);
  for (const std::string_view group : lab::task_groups) {
    const bool chosen = names[choice] == "tasks" || names[choice] == group;
    if (chosen && std::ranges::count(eval.groups, group) == 0) eval.groups.push_back(group);
  }
}

void declare_suites(Options& options, EvalOptions& given) {
  lab::EvalSettings& eval = given.eval;
  options.group("Suites");
  options
      .add("--suite", "NAME",
           "smoke, tasks (or one of arithmetic, logic, facts, json, tools), needles, loops, perplexity, or python, "
           "which runs the model's code in a sandbox; may be repeated (all but python)",
           [&eval](const std::string& text) { add_suite(eval, text); })
      .list = true;
  options.add("--against", "OTHER",
              "Compare with a model, with other options ('--kv f16', '--url URL'), with saved results (.jsonl) or "
              "with saved logits (.safetensors)",
              [&given](const std::string& text) {
                if (trim(text).empty()) fail("the value is empty");
                if (!given.against.empty())
                  fail("there is one baseline; repeat --model or an option to compare several with it");
                given.against = trim(text);
              });
  options.add("--tasks", "N", "Tasks in each group (20)", integer_into(eval.task_count, 1, 2000));
  options.add("--loops", "N", "Long replies to check for loops (4)",
              integer_into(eval.loop_count, 1, lab::max_loop_trials));
  options.add("--needle-lengths", "N", "Tokens round each needle, as a list or a range (1000,4000,16000)",
              numbers_into(eval.needle_lengths, 64, max_needle_tokens));
  options.add("--needle-depths", "N", "How far in it is, in percent (0-100+25)",
              numbers_into(eval.needle_depths, 0, 100));
  options.add("--text", "FILE", "The text for perplexity and KL: plain, or JSON with ids or rows (a short passage)",
              [&eval](const std::string& path) { eval.text.text = read_text_file(path); });
  options.add("--text-tokens", "N", "Score only its first so many tokens", integer_into(eval.text.max_tokens, 2));
  options.add("--row-tokens", "N", "Cut plain text into rows of so many tokens (2048)",
              integer_into(eval.text.row_tokens, 2));
  options.add("--save-logits", "FILE", "Keep the logits as .safetensors, for a later --against",
              text_into(eval.text.save_logits));

  options.group("Replies");
  options.add("--reasoning,-rea,--thinking", "on|off", "Thinking, which is never left to the template (off)",
              [&eval](const std::string& text) { eval.thinking = parse_boolean(text); });
  options.add("--n-predict,-n,--max-tokens", "N", "The most tokens in a reply (1024; 8192 with thinking)",
              integer_into(eval.max_tokens, 1));
  options.add("--streams", "N", "Requests at once (Pergola's slots; 1 on other servers)",
              integer_into(eval.streams, 1, 256));
  declare_sampling_options(options, eval.sampling);
}

void sort_out(std::vector<int>& values) {
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

// An option of one suite chooses that suite.
void choose_defaults(lab::EvalSettings& eval) {
  const lab::TextSettings& text = eval.text;
  if (text.text || !text.reference.empty() || !text.save_logits.empty()) add_suite(eval, "perplexity");
  if (!eval.needle_lengths.empty() || !eval.needle_depths.empty()) add_suite(eval, "needles");
  if (eval.suites.empty()) {
    for (const char* name : {"smoke", "tasks", "needles", "loops", "perplexity"}) add_suite(eval, name);
  }
  if (eval.needle_depths.empty()) eval.needle_depths = {0, 25, 50, 75, 100};
  sort_out(eval.needle_lengths);
  sort_out(eval.needle_depths);
}

int evaluate(EvalOptions& given) {
  const std::string& against = given.against;
  const std::string extension =
      against.starts_with('-') ? "" : lower_case(std::filesystem::path(against).extension().string());
  const bool against_saved = extension == ".jsonl" || extension == ".json";
  if (extension == ".safetensors") given.eval.text.reference = against;
  const bool against_target = !against.empty() && !against_saved && extension != ".safetensors";
  choose_defaults(given.eval);
  if ((against_saved || against_target) && given.eval.sampling.temperature != 0) fail("--against compares at --temp 0");

  std::vector<lab::TargetSettings> targets = given.sweep.targets();
  const lab::TextSettings& text = given.eval.text;
  const bool has_files = targets.front().url.empty();
  if (!has_files && (text.text || !text.reference.empty() || !text.save_logits.empty())) {
    fail("perplexity and KL need the logits, and so the model's files in place of --url");
  }
  if (!text.save_logits.empty() &&
      (targets.size() > 1 || lower_case(text.save_logits.extension().string()) != ".safetensors")) {
    fail("--save-logits takes one run, and a name that ends in .safetensors");
  }
  std::optional<lab::TargetSettings> baseline;
  if (against_target) locate_target(baseline.emplace(Sweep::vary(targets.front(), against)));
  if (!given.output.shown.empty() && !given.sweep.names_target() && !against_target) targets.clear();
  for (lab::TargetSettings& target : targets) locate_target(target);

  lab::Results results(given.output);
  lab::Evaluation evaluation(given.eval, results);
  if (against_saved) evaluation.read_baseline(against);
  const bool compared = !targets.empty() || evaluation.compare();
  const int status = measure_each(targets, results, [&](const lab::TargetSettings& target) {
    const bool whole = !baseline || evaluation.measure_baseline(*baseline, has_files);
    baseline.reset();
    return evaluation.measure(target) && whole;
  });
  return compared ? status : 1;
}

}  // namespace

Action declare_eval(Options& options) {
  const auto given = std::make_shared<EvalOptions>();
  declare_suites(options, *given);
  given->sweep.declare(options);
  declare_output_options(options, given->output);
  return [given] { return evaluate(*given); };
}

}  // namespace pergola
