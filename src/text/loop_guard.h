#pragma once

#include <cstdint>
#include <vector>

#include "core/numeric.h"

namespace pergola {

// Notices a reply that repeats one stretch of tokens exactly, again and again. A table or a file whose rows differ at
// all is no loop, and even identical rows pass unless they run on for many windows.
class LoopGuard {
 public:
  static constexpr int default_window = 800;

  // Thinking loops once `window` tokens, and at least four rounds, are pure repetition. An answer or a tool call gets
  // sixteen times the window. A window of 0 turns the guard off.
  explicit LoopGuard(int window = default_window) : window_(window) {}

  // Returns true if the reply is now in a loop. The count starts afresh after that, and when `thinking` changes.
  bool push(Token token, bool thinking);

 private:
  void restart();

  int window_;
  bool thinking_ = false;
  std::vector<Token> tokens_;
  // The period is sought in the tokens since each of two starting points, with Knuth, Morris and Pratt's borders.
  struct Search {
    size_t start = 0;
    std::vector<uint32_t> borders;
  };
  std::vector<Search> searches_;
};

}  // namespace pergola
