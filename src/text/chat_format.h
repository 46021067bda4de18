#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/numeric.h"
#include "text/conversation.h"
#include "text/reply_format.h"

namespace pergola {

class Tokenizer;
struct TextAssets;

// A place where a later prompt is likely to part from this one.
struct TurnBoundary {
  // In rising order of what a snapshot there is worth.
  enum class Kind : uint8_t {
    message,           // The start of a user, tool or later system turn.
    reply,             // Just inside an assistant turn that follows tool results.
    reply_after_user,  // Just inside an assistant turn that follows a user's: dropping old thinking changes what
                       // follows.
    system_end,        // The end of the opening, which other conversations share.
  };

  int offset = 0;  // The number of tokens before it.
  Kind kind = Kind::message;
};

struct ImageSpan {
  int image = 0;  // Part::image.
  int offset = 0;
  int token_count = 0;  // This many placeholder tokens stand at `offset`.
};

struct Prompt {
  std::string text;  // As rendered, with one placeholder for each image.
  std::vector<Token> tokens;
  std::vector<TurnBoundary> boundaries;  // In rising order of offset, all inside the prompt or at its end.
  std::vector<ImageSpan> images;         // In rising order of offset.
  ReplyFormat reply;
};

// A model's chat template, and what trial renderings reveal about it. Any number of threads may use one.
class ChatFormat {
 public:
  struct Capabilities {
    bool tools = false;
    bool thinking = false;
    bool thinks_by_default = false;
    bool effort = false;
    bool images = false;
  };

  // Uses assets.chat_template, or plain ChatML if that is empty. Throws Error for a template that does not parse.
  // The tokenizer must outlive this object.
  ChatFormat(const Tokenizer& tokenizer, const TextAssets& assets);
  ChatFormat(const ChatFormat&) = delete;
  ChatFormat& operator=(const ChatFormat&) = delete;
  ~ChatFormat();

  // Throws RequestError, also for whatever the template raises.
  Prompt build_prompt(const Conversation& conversation) const;

  const std::string& source() const;
  const Capabilities& capabilities() const;

 private:
  struct Implementation;
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace pergola
