#pragma once

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/numeric.h"
#include "core/strings.h"
#include "text/utf8.h"

// What the compiler and the constraints share. Nothing else sees XGrammar.
namespace pergola {

class Tokenizer;

class Grammar {
 public:
  std::optional<xgrammar::CompiledGrammar> compiled;  // Without one, all is allowed but `banned`.
  Token banned = -1;
  int logit_count = 0;
  const Tokenizer* tokenizer = nullptr;
  std::vector<Token> stop_tokens;
  std::vector<Token> padding;  // The tokens of one newline and of two, where there are such.
};

// XGrammar's messages start with a time and a source file.
inline std::string grammar_fault(const std::exception& error) {
  std::string_view text = error.what();
  if (text.starts_with('[')) text.remove_prefix(std::min(text.find(": ") + 2, text.size()));
  return to_valid_utf8(trim(text.substr(0, 300)));
}

// Returns whether any token is allowed.
inline bool fill_allowed(xgrammar::GrammarMatcher& matcher, std::span<uint32_t> mask) {
  int64_t words = std::ssize(mask);
  DLTensor tensor{
      .data = mask.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words};
  matcher.FillNextTokenBitmask(&tensor);
  return std::ranges::any_of(mask, std::identity());
}

}  // namespace pergola
