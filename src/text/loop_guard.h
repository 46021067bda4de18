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

  // Thinking loops once its last `window` tokens or more are pure repetition, of at least four rounds. An answer or a
  // tool call gets sixteen times the window. A window of 0 turns the guard off.
  explicit LoopGuard(int window = default_window) : window_(window) {}

  // Returns true if the reply is now in a loop. The count starts afresh after that, and when `thinking` changes.
  bool push(Token token, bool thinking);

 private:
  bool repeats(size_t length);

  int window_;
  bool thinking_ = false;
  std::vector<Token> tokens_;
  std::vector<uint32_t> matches_;
};

}  // namespace pergola
