#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/numeric.h"
#include "text/reply_format.h"

namespace pergola {

class Tokenizer;

struct ReplyEvent {
  enum class Kind : uint8_t {
    reasoning,
    content,
    call_start,      // `text` is the tool's whole name.
    call_arguments,  // A piece of the arguments. A call's pieces join to a JSON object if call_end follows.
    call_end,
  };

  Kind kind = Kind::content;
  std::string text;  // Whole UTF-8.
  int call = 0;      // Counts this reply's calls from 0.
};

// Turns a reply's tokens into events as soon as their meaning is certain. Events are appended to the caller's list;
// text joins the list's last event when that is of the same kind.
class ReplyParser {
 public:
  // Stop strings apply to the answer's content only. The tokenizer must outlive this object.
  ReplyParser(const Tokenizer& tokenizer, ReplyFormat format, std::vector<std::string> stop_strings = {});
  ReplyParser(ReplyParser&&) noexcept;
  ReplyParser& operator=(ReplyParser&&) noexcept;
  ~ReplyParser();

  // Special tokens give no text. Returns false once the reply is over: a stop string matched, or the only call that
  // tool_choice allows has ended.
  bool push(Token token, std::vector<ReplyEvent>& events);

  // Releases what was held back; call it once, however the reply ended. `cut_off` says that a limit ended it, and not
  // the model: then an open call gets no call_end, and calls inside thinking stay thinking.
  void finish(bool cut_off, std::vector<ReplyEvent>& events);

  bool thinking() const;
  // False while an end-of-turn token would leave the user with no answer: inside thinking, unless that ends in whole
  // calls to declared tools. Feed the model closing_tokens() in its place.
  bool may_end() const;
  // Tokens that close the think block, after `message` if there is one. Push them like any others.
  std::vector<Token> closing_tokens(std::string_view message = {}) const;

  int reasoning_token_count() const;
  int finished_call_count() const;
  bool inside_call() const;  // After finish(): the last call was cut off.
  // How many of the last tokens have a part in the matched stop string, or in what may become one.
  int held_token_count() const;
  const std::optional<std::string>& matched_stop() const;

 private:
  class Implementation;
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace pergola
