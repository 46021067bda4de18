#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "server/failure.h"
#include "server/generation/reply.h"
#include "server/generation/request.h"
#include "server/json/field.h"

namespace pergola {
class Tokenizer;
}

namespace pergola::server {

// All of it outlives the writer.
struct WriterContext {
  const Field& body;
  const GenerationRequest& request;
  const Tokenizer& tokenizer;
};

// Puts one reply into a protocol's words: whole, or as server-sent events. The defaults are those of OpenAI's streams.
class ReplyWriter {
 public:
  explicit ReplyWriter(const WriterContext& context) : context_(context) {}
  virtual ~ReplyWriter() = default;

  virtual Json whole(const Reply& reply) = 0;

  virtual void begin(const Reply& reply) = 0;
  virtual void update(const Reply& reply, const Update& update) = 0;
  // A real event that adds nothing: agents' idle timers do not count comments.
  virtual void keep_alive(const Reply& reply) = 0;
  virtual void end(const Reply& reply) = 0;
  // Instead of `end`.
  virtual void fail(const Reply& reply, const Failure& failure);
  // Whether streaming clients look for a context overflow in the stream, and not in the status.
  virtual bool streams_overflow() const { return false; }

  // The events since the last call.
  std::string take_events() { return std::exchange(events_, {}); }

 protected:
  const WriterContext& context() const { return context_; }
  void emit(const Json& data);
  // With an `event:` line that repeats the data's type.
  void emit_named(const Json& data);
  void emit_done() { events_ += "data: [DONE]\n\n"; }

 private:
  WriterContext context_;
  std::string events_;
};

struct Protocol {
  GenerationRequest (*read)(const Field& body);
  std::unique_ptr<ReplyWriter> (*make_writer)(const WriterContext& context);
};

extern const Protocol chat_protocol;               // OpenAI's chat completions.
extern const Protocol completions_protocol;        // OpenAI's text completions.
extern const Protocol native_completion_protocol;  // llama-server's /completion.
extern const Protocol messages_protocol;           // Anthropic's Messages.
extern const Protocol responses_protocol;          // OpenAI's Responses.

template <typename Writer>
std::unique_ptr<ReplyWriter> make_writer(const WriterContext& context) {
  return std::make_unique<Writer>(context);
}

}  // namespace pergola::server
