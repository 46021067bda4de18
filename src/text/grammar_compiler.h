#pragma once

#include <cstdint>
#include <memory>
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
  // RequestError for a schema, pattern or grammar that is malformed, or that takes over two seconds to compile.
  std::shared_ptr<const Grammar> compile(const OutputShape& shape, const ReplyFormat& format) const;

 private:
  struct Implementation;
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace pergola
