#include "lab/eval/eval.h"

#include <fmt/ranges.h>

#include <deque>
#include <future>
#include <map>
#include <nlohmann/json.hpp>

#include "core/scratch_folder.h"
#include "core/strings.h"
#include "formats/synthetic.h"
#include "lab/eval/compare.h"
#include "lab/eval/sandbox.h"
#include "lab/eval/smoke.h"
#include "lab/statistics.h"
#include "lab/texts.h"
#include "text/utf8.h"

namespace pergola::lab {
namespace {

constexpr int answer_tokens = 1024;
constexpr int thinking_tokens = 8192;
constexpr int needle_answer_tokens = 64;
constexpr size_t kept_reply_bytes = 2000;

// Some servers leave the thinking in the answer.
void separate_thinking(Answer& answer) {
  constexpr std::string_view end_tag = "</think>";
  const size_t end = answer.content.find(end_tag);
  if (!answer.reasoning.empty() || (end == std::string::npos && !trim(answer.content).starts_with("<think>"))) return;
  answer.reasoning = answer.content.substr(0, end);
  answer.content = end == std::string::npos ? "" : answer.content.substr(end + end_tag.size());
}

std::string judge(const Trial& trial, const Answer& answer, Suite suite) {
  const bool cut_off = answer.finish_reason == "length";
  const bool silent = trim(answer.content).empty() && answer.calls.empty();
  const bool passes = trial.check(answer);
  if (suite == Suite::loops && !passes) return "looped";
  if (cut_off && silent && !answer.reasoning.empty()) return "cut off while thinking";
  if (silent) return "empty";
  // The last line of a reply that was cut off is no conclusion, whatever it says.
  if (passes && !(cut_off && suite == Suite::tasks)) return "passed";
  return cut_off ? "cut off" : "wrong";
}

class Tally {
 public:
  void add(const std::string& outcome) {
    ++count_;
    ++outcomes_[outcome];
  }

  Json row(const std::string& test) {
    const int passed = outcomes_["passed"];
    std::string note = fmt::format("{} of {} passed", passed, count_);
    for (const auto& [outcome, count] : outcomes_) {
      if (outcome != "passed") note += fmt::format("; {} {}", count, outcome);
    }
    const Interval share = share_interval(passed, count_);
    return {{"test", test},           {"value", 100 * share.value}, {"unit", "%"},
            {"low", 100 * share.low}, {"high", 100 * share.high},   {"note", note},
            {"outcomes", outcomes_}};
  }

 private:
  int count_ = 0;
  std::map<std::string, int> outcomes_;
};

class Examiner {
 public:
  Examiner(const Target& target, const EvalSettings& settings, Results& results)
      : target_(target), settings_(settings), results_(results) {}

  bool run(Suite suite) {
    const uint64_t seed = settings_.sampling.seed;
    switch (suite) {
      case Suite::smoke:
        return run_smoke_test(target_, results_);
      case Suite::tasks:
        return examine(suite, make_tasks(settings_.groups, settings_.task_count, seed));
      case Suite::python:
        return examine(suite, make_python_tasks(settings_.task_count, seed));
      case Suite::needles:
        return examine(suite, needles());
      case Suite::loops:
        return examine(suite, make_loop_trials(settings_.loop_count, seed));
      case Suite::perplexity:
        break;
    }
    return true;
  }

 private:
  std::vector<Trial> needles() const {
    std::vector<int> lengths = settings_.needle_lengths;
    if (lengths.empty()) {
      for (const int length : {1000, 4000, 16000}) {
        if (lengths.empty() || length + needle_answer_tokens < target_.context()) lengths.push_back(length);
      }
    }
    std::vector<Trial> trials;
    for (const int length : lengths) {
      const auto needle = [&](size_t characters, int depth) {
        return make_needle(characters, length, depth, settings_.sampling.seed);
      };
      const size_t size = fit_chat(target_.client(), length, [&](size_t characters) {
        return Json::array({message("user", needle(characters, 0).prompt)});
      });
      for (const int depth : settings_.needle_depths) trials.push_back(needle(size, depth));
    }
    return trials;
  }

  Json ask(const Trial& trial, Suite suite) const {
    const int usual_tokens = settings_.thinking        ? thinking_tokens
                             : suite == Suite::needles ? needle_answer_tokens
                                                       : answer_tokens;
    Json body = request_fields(settings_.sampling, settings_.max_tokens > 0 ? settings_.max_tokens : usual_tokens);
    body["messages"] = Json::array({message("user", trial.prompt)});
    if (!trial.tools.empty()) body["tools"] = Json::parse(trial.tools);
    set_thinking(body, settings_.thinking);
    Answer answer = target_.client().generate(body);
    separate_thinking(answer);

    std::string reply = answer.content;
    for (const ToolCall& call : answer.calls) reply += call.name + call.arguments;
    Json row{{"outcome", judge(trial, answer, suite)},
             {"expected", trial.expected},
             {"reply",
              to_valid_utf8(std::string_view(reply).substr(reply.size() - std::min(reply.size(), kept_reply_bytes)))},
             {"reply_id", digest(answer.reasoning + '\0' + reply)},
             {"prompt_tokens", answer.prompt_tokens},
             {"output_tokens", answer.output_tokens}};
    if (suite == Suite::loops) {
      const Repetition repetition = measure_repetition(answer.content);
      row.update({{"repeated_share", repetition.repeated_share}, {"most_windows", repetition.most_windows}});
    }
    return row;
  }

  bool examine(Suite suite, const std::vector<Trial>& trials) {
    const std::string name(suite_names[static_cast<size_t>(suite)]);
    // Long prompts would only wait for each other's share of the cache.
    const bool shares = target_.is_pergola() && suite != Suite::needles;
    const size_t streams = settings_.streams > 0 ? settings_.streams
                           : shares              ? target_.fields().value("n_parallel", 1)
                                                 : 1;
    std::deque<std::future<Json>> running;
    Tally all;
    Tally group;
    std::string first_error;
    for (size_t index = 0; index < trials.size(); ++index) {
      for (size_t next = index + running.size(); next < std::min(index + streams, trials.size()); ++next) {
        running.push_back(std::async(std::launch::async, [&, next] { return ask(trials[next], suite); }));
      }
      const Trial& trial = trials[index];
      Json row{{"test", name}, {"item", trial.name}};
      if (suite == Suite::needles) row.update({{"length", trial.length}, {"depth", trial.depth}});
      if (suite != Suite::needles) row["prompt"] = trial.prompt;
      const bool answered = results_.attempt(row, [&] { row.update(running.front().get()); });
      running.pop_front();
      target_.check();
      if (!answered && first_error.empty()) first_error = row["error"];
      for (Tally* tally : {&all, &group}) tally->add(answered ? row["outcome"].get<std::string>() : "refused");
      const bool ends_group = index + 1 == trials.size() || trials[index + 1].group != trial.group;
      if (ends_group && !trial.group.empty()) results_.add(std::exchange(group, {}).row(name + ": " + trial.group));
    }
    results_.add(all.row(name));
    if (!first_error.empty()) results_.add({{"test", name + ": requests"}, {"error", first_error}});
    return first_error.empty();
  }

  const Target& target_;
  const EvalSettings& settings_;
  Results& results_;
};

// For a run that starts no server.
Json scorer_fields(const TargetSettings& target, const Scorer& scorer) {
  std::vector<std::string> devices;
  for (const StagePlan& stage : scorer.plan().stages) devices.push_back(stage.device.name);
  return {{"run", run_name(target, scorer.checkpoint().name())},
          {"model_filename", target.model.location},
          {"model_type", scorer.checkpoint().description()},
          {"synthetic", is_synthetic(target.model.location)},
          {"build_info", "pergola " PERGOLA_VERSION},
          {"devices", fmt::to_string(fmt::join(devices, " + "))},
          {"kv", to_string(scorer.plan().kv_format)},
          {"n_ubatch", scorer.plan().prefill_rows}};
}

}  // namespace

Evaluation::Evaluation(EvalSettings settings, Results& results) : settings_(std::move(settings)), results_(results) {
  if (settings_.suites.contains(Suite::python)) require_sandbox();
}

Evaluation::~Evaluation() = default;

bool Evaluation::run(const TargetSettings& settings, const TextSettings& text) {
  const auto begin = [&](Json fields) {
    fields.update({{"temperature", settings_.sampling.temperature}, {"seed", settings_.sampling.seed}});
    results_.begin_run("eval", fields);
  };
  const bool scores = settings_.suites.contains(Suite::perplexity);
  const bool serves = !settings.url.empty() || settings_.suites.size() > (scores ? 1 : 0);
  bool whole = true;
  if (serves) {
    const Target target(settings, false);
    Json fields = target.fields();
    fields["thinking"] = settings_.thinking;
    begin(fields);
    Examiner examiner(target, settings_, results_);
    for (const Suite suite : settings_.suites) whole &= examiner.run(suite);
  }
  if (!scores) return whole;
  if (!settings.url.empty()) {
    results_.add(
        {{"test", "perplexity"}, {"outcome", "skipped"}, {"note", "it needs the logits, and so the model's files"}});
    return whole;
  }
  Scorer scorer(settings.model);
  if (!serves) begin(scorer_fields(settings, scorer));
  score_text(scorer, text, results_);
  return whole;
}

bool Evaluation::measure_baseline(const TargetSettings& target, bool keep_logits) {
  TextSettings text = settings_.text;
  text.save_logits.clear();
  std::optional<ScratchFolder> scratch;
  if (keep_logits && target.url.empty() && text.reference.empty() && settings_.suites.contains(Suite::perplexity)) {
    text.save_logits = scratch.emplace().path() / "logits.safetensors";
  }
  const bool whole = run(target, text);
  baseline_ = std::make_unique<Json>(last_evaluation(results_.rows()));
  if (!scratch) return whole;
  // Open and without a name, these gigabytes go when the process does, however it ends.
  baseline_logits_ = std::make_unique<File>(text.save_logits, O_RDONLY);
  settings_.text.reference = fmt::format("/proc/self/fd/{}", baseline_logits_->descriptor());
  settings_.text.reference_is_optional = true;
  return whole;
}

void Evaluation::read_baseline(const std::filesystem::path& saved) {
  baseline_ = std::make_unique<Json>(last_evaluation(read_results(saved)));
  if (baseline_->empty()) fail("{} holds no evaluation", saved.string());
}

bool Evaluation::measure(const TargetSettings& target) {
  const bool whole = run(target, settings_.text);
  return compare() && whole;
}

bool Evaluation::compare() {
  return !baseline_ || compare_evaluations(last_evaluation(results_.rows()), *baseline_, results_);
}

}  // namespace pergola::lab
