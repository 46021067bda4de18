#pragma once

#include <string>
#include <utility>
#include <vector>

#include "cli/options/options.h"
#include "lab/report/results.h"
#include "lab/target.h"

// The options that bench and eval share.
namespace pergola {

// "512", "1,2,4", "0-8", "0-64K+8K" or "1-32*2".
std::vector<int> parse_numbers(std::string_view text, int least, int most);
// Each use adds to the list.
Setter numbers_into(std::vector<int>& target, int least, int most);

// The server's own model and engine options, where each use gives one more value to try.
class Sweep {
 public:
  void declare(Options& options);

  bool names_target() const { return !models_.empty() || !urls_.empty(); }
  // One for each combination. Their models have yet to be located.
  std::vector<lab::TargetSettings> targets() const;
  // `base` with other options, as they would be typed: "--kv 8", "other.gguf", "--url localhost:8081".
  static lab::TargetSettings vary(const lab::TargetSettings& base, const std::string& changes);

 private:
  struct Axis {
    std::string option;
    std::vector<std::string> values;
  };

  void add_value(const std::string& option, const std::string& value);

  std::vector<std::string> models_;
  std::vector<std::string> urls_;
  std::string api_key_;
  std::string label_;
  std::vector<Axis> axes_;
};

void locate_target(lab::TargetSettings& target);

// Help gives the values that `sampling` has now as the defaults.
void declare_sampling_options(Options& options, lab::Sampling& sampling);
void declare_output_options(Options& options, lab::OutputSettings& output);

// Measures each target in turn, finishes the results and gives the exit status. A target that fails, as one that does
// not fit does, is logged and does not end the sweep.
int measure_each(const std::vector<lab::TargetSettings>& targets, lab::Results& results,
                 const std::function<bool(const lab::TargetSettings&)>& measure);

}  // namespace pergola
