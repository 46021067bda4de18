#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "core/file.h"
#include "lab/eval/perplexity.h"
#include "lab/eval/trial.h"
#include "lab/target.h"

namespace pergola::lab {

enum class Suite : uint8_t { smoke, tasks, python, needles, loops, perplexity };

inline const std::vector<std::string_view> suite_names{"smoke", "tasks", "python", "needles", "loops", "perplexity"};

struct EvalSettings {
  std::set<Suite> suites;
  Sampling sampling;
  bool thinking = false;
  int max_tokens = 0;  // 0 is enough for most replies, and more with thinking.
  int streams = 0;     // 0 is one, or all of Pergola's slots, since its replies do not depend on their company.

  std::vector<std::string_view> groups;  // Of tasks.
  int task_count = 20;                   // In each group.
  int loop_count = 4;
  std::vector<int> needle_lengths;  // Empty for a few that fit.
  std::vector<int> needle_depths;
  TextSettings text;
};

// Evaluates any number of targets, each against the same baseline if there is one.
class Evaluation {
 public:
  // Fails at once if a suite cannot be run here.
  Evaluation(EvalSettings settings, Results& results);
  ~Evaluation();

  // These give false if something could not be measured. A low score is a measurement.
  bool measure_baseline(const TargetSettings& target, bool keep_logits);
  void read_baseline(const std::filesystem::path& saved);
  bool measure(const TargetSettings& target);
  // Compares the last evaluation in the results with the baseline.
  bool compare();

 private:
  bool run(const TargetSettings& target, const TextSettings& text);

  EvalSettings settings_;
  Results& results_;
  std::unique_ptr<Json> baseline_;
  std::unique_ptr<File> baseline_logits_;
};

}  // namespace pergola::lab
