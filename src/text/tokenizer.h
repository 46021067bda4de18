#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/numeric.h"

namespace pergola {

struct Vocabulary;

// Byte-level BPE. Any number of threads may use one tokenizer. Markers are the vocabulary's added tokens, such as
// <|im_end|> and <think>.
class Tokenizer {
 public:
  enum class Markers : uint8_t { parse, as_text };

  struct MarkerMatch {
    size_t offset = 0;
    size_t length = 0;
    Token token = 0;
  };

  explicit Tokenizer(const Vocabulary& vocabulary);
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;
  ~Tokenizer();

  // Bytes that are not UTF-8 are read as U+FFFD. The text between two markers is remembered, so a history that is
  // sent again costs little more than a hash.
  std::vector<Token> encode(std::string_view text, Markers markers = Markers::parse) const;
  // Whole UTF-8, with U+FFFD for bytes that are not.
  std::string decode(std::span<const Token> tokens, bool keep_special = true) const;

  // The ids below this are tokens; the model's logits beyond are padding.
  int size() const;
  // A token's bytes, which need not be whole characters. Empty for an id that is no token.
  std::string_view piece(Token token) const;
  bool is_marker(Token token) const;
  // A marker that is left out of replies.
  bool is_special(Token token) const;
  std::optional<Token> marker(std::string_view text) const;
  // The first marker that starts at or after `from`; of several there, the longest.
  std::optional<MarkerMatch> find_marker(std::string_view text, size_t from = 0) const;

 private:
  struct Implementation;
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace pergola
