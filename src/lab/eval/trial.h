#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "lab/client.h"

namespace pergola::lab {

// One question whose answer can be checked exactly. JSON is held as text, to keep this header light.
struct Trial {
  std::string group;  // "arithmetic", or a needle's length.
  std::string name;   // The same in every run with the same seed.
  std::string prompt;
  std::string tools;  // Empty for none.
  std::string expected;
  std::function<bool(const Answer&)> check;

  int length = 0;  // A needle's, and how far into the text it is, in percent.
  int depth = 0;
};

inline const std::vector<std::string_view> task_groups{"arithmetic", "logic", "facts", "json", "tools"};

inline constexpr int max_loop_trials = 32;

// Up to `count` of each group, all different.
std::vector<Trial> make_tasks(const std::vector<std::string_view>& groups, int count, uint64_t seed);
// Their checks run the model's code, in the sandbox.
std::vector<Trial> make_python_tasks(int count, uint64_t seed);
std::vector<Trial> make_loop_trials(int count, uint64_t seed);
Trial make_needle(size_t characters, int length, int depth, uint64_t seed);

// The checks look at what follows the last "Answer:", or else at the last line.
bool ends_with_number(std::string_view reply, int64_t number);
bool ends_with_choice(std::string_view reply, std::string_view right, const std::vector<std::string>& choices);
// The inside of the last fenced block, or else all of the reply.
std::string_view code_of(std::string_view reply);
// Keys may come in any order.
bool same_json(std::string_view text, std::string_view expected);

struct Repetition {
  double repeated_share = 0;  // Of the runs of four words, those that came before.
  int most_windows = 0;       // How often the commonest run of twelve words comes.

  bool is_loop() const { return repeated_share > 0.2 || most_windows >= 3; }
};
Repetition measure_repetition(std::string_view text);

// Tells texts apart in saved results. It must never change.
std::string digest(std::string_view bytes);

}  // namespace pergola::lab
