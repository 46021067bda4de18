#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/numeric.h"
#include "text/reply_format.h"

namespace pergola {

class Tokenizer;
class Grammar;  // Compiled and immutable; requests share it.

// What the answer must look like.
struct OutputShape {
  enum class Kind : uint8_t { any, json_object, json_schema, regex, gbnf } kind = Kind::any;
  std::string text;   // The schema as JSON text, the pattern or the grammar.
  std::string field;  // The request's field, for errors.
};

// Compiles and remembers grammars. Any number of threads may use one; call it off the engine's thread.
class GrammarCompiler {
 public:
  // Masks cover `logit_count` ids. The vocabulary is indexed on first use, or by prepare(). The tokenizer must outlive
  // this object and its grammars.
  GrammarCompiler(const Tokenizer& tokenizer, std::vector<Token> stop_tokens, int logit_count);
  GrammarCompiler(const GrammarCompiler&) = delete;
  GrammarCompiler& operator=(const GrammarCompiler&) = delete;
  ~GrammarCompiler();

  void prepare() const;

  // The grammar for `shape` and for the format's tool_choice, or null if the reply is free. With tools on `automatic`,
  // the answer is of that shape or is calls. What a schema asks that cannot be enforced cheaply is loosened. Throws
  // RequestError for a schema, pattern or grammar that is malformed.
  std::shared_ptr<const Grammar> compile(const OutputShape& shape, const ReplyFormat& format) const;

 private:
  struct Implementation;
  std::unique_ptr<Implementation> implementation_;
};

// One reply's place in a grammar. Thinking is free; the grammar starts with the answer, and allows a stop token only
// where the answer is whole.
class Constraint {
 public:
  Constraint(std::shared_ptr<const Grammar> grammar, const ReplyFormat& format);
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
