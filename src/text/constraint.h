#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "core/numeric.h"
#include "text/grammar_compiler.h"
#include "text/reply_format.h"

namespace pergola {

// One reply's place in a grammar. Thinking is free; the grammar starts with the answer, and allows a stop token only
// where the answer is whole.
class Constraint {
 public:
  Constraint(std::shared_ptr<const Grammar> grammar, const ReplyFormat& format);
  // For another reply to the same prompt. Copies share one allowance of time, so one thread must use them all.
  Constraint(const Constraint& other);
  Constraint& operator=(const Constraint&) = delete;
  Constraint(Constraint&&) noexcept;
  Constraint& operator=(Constraint&&) noexcept;
  ~Constraint();

  // Takes every token of the reply, thinking included. Returns false, and changes nothing, if it is not allowed.
  bool accept(Token token);
  // Takes back the last `count` accepted tokens. A draft tree is walked with accept, fill_mask and this.
  void rewind(int count);

  // The words in one mask: token t is allowed when bit t % 32 of word t / 32 is set.
  int mask_words() const;

  // Fills `mask` for the next token. Returns false, leaving it alone, if any token may follow.
  bool fill_mask(std::span<uint32_t> mask);

  // Empty, unless matching took 3 s more than its 2 ms a call. From then on masks allow only stop tokens, and the
  // reply should be reported as failed, with this message.
  const std::string& failure() const;

 private:
  class Implementation;
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace pergola
