#include "text/tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/format.h>
#include <pcre2.h>

#include <array>
#include <map>

#include "core/error.h"
#include "formats/checkpoint.h"
#include "text/byte_pair_encoder.h"
#include "text/recent_cache.h"
#include "text/utf8.h"

namespace pergola {
namespace {

constexpr size_t least_cached_bytes = 64;
constexpr size_t cached_text_bytes = size_t{16} << 20;

std::string split_pattern(Vocabulary::Split split) {
  // Unicode's White_Space, which PCRE2's \s is not quite.
  constexpr std::string_view space =
      R"(\t-\r \x{85}\x{A0}\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000})";
  if (split == Vocabulary::Split::qwen) {
    return fmt::format(R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\pL\pN]?[\pL\pM]+|\pN| ?[^{0}\pL\pM\pN]+[\r\n]*)"
                       R"(|[{0}]*[\r\n]+|[{0}]+(?![^{0}])|[{0}]+)",
                       space);
  }
  // GPT-2's pattern, run on text that was first cut at every digit.
  return fmt::format(R"('s|'t|'re|'ve|'m|'ll|'d| ?\pL+|\pN| ?[^{0}\pL\pN]+|[{0}]+(?![^{0}\pN])|[{0}]+)", space);
}

// Cuts text into the words within which tokens merge.
class WordSplitter {
 public:
  explicit WordSplitter(const std::string& pattern) {
    int error = 0;
    size_t offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                              PCRE2_UTF | PCRE2_UCP | PCRE2_ANCHORED, &error, &offset, nullptr));
    if (!code_) fail("PCRE2 refused the tokenizer's pattern with error {}", error);
    pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // Where that is forbidden, pcre2_match interprets.
    pcre2_set_match_limit(context_.get(), UINT32_MAX);
  }

  template <typename Visit>
  void split(std::string_view text, const Visit& visit) const {
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                    pcre2_match_data_free);
    const size_t* bounds = pcre2_get_ovector_pointer(match.get());
    for (size_t offset = 0; offset < text.size(); offset = bounds[1]) {
      const int status = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), offset,
                                     PCRE2_NO_UTF_CHECK, match.get(), context_.get());
      if (status < 0) fail("the text could not be cut into words (PCRE2 error {})", status);
      visit(text.substr(offset, bounds[1] - offset));
    }
  }

 private:
  std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code_{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context_{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

struct MarkerNode {
  Token token = -1;
  std::map<char, size_t> children;
};

enum class TokenKind : uint8_t { ordinary, marker, special };

}  // namespace

struct Tokenizer::Implementation {
  explicit Implementation(const Vocabulary& vocabulary)
      : encoder(vocabulary),
        splitter(split_pattern(vocabulary.split)),
        normalises(vocabulary.split == Vocabulary::Split::qwen),
        kinds(vocabulary.tokens.size()) {
    for (const AddedToken& added : vocabulary.added) {
      if (added.text.empty()) continue;
      kinds[added.id] = added.special ? TokenKind::special : TokenKind::marker;
      starts_marker[static_cast<uint8_t>(added.text[0])] = true;
      size_t node = 0;
      for (const char byte : added.text) {
        node = marker_trie[node].children.try_emplace(byte, marker_trie.size()).first->second;
        if (node == marker_trie.size()) marker_trie.emplace_back();
      }
      marker_trie[node].token = added.id;
    }
  }

  void encode_afresh(std::string_view text, std::vector<Token>& tokens) const {
    std::string clean = to_valid_utf8(text);
    if (normalises) clean = to_nfc(clean);
    splitter.split(clean, [&](std::string_view word) { encoder.encode(word, tokens); });
  }

  void encode_segment(std::string_view text, std::vector<Token>& tokens) {
    if (text.size() < least_cached_bytes || text.size() > cached_text_bytes) {
      if (!text.empty()) encode_afresh(text, tokens);
      return;
    }
    const auto segment = cache.get(text, text.size() + least_cached_bytes, [&] {
      auto fresh = std::make_shared<std::vector<Token>>();
      encode_afresh(text, *fresh);
      fresh->shrink_to_fit();
      return fresh;
    });
    tokens.insert(tokens.end(), segment->begin(), segment->end());
  }

  TokenKind kind(Token token) const {
    return static_cast<size_t>(token) < kinds.size() ? kinds[token] : TokenKind::ordinary;
  }

  BytePairEncoder encoder;
  WordSplitter splitter;
  bool normalises;
  std::vector<TokenKind> kinds;
  std::array<bool, 256> starts_marker{};
  std::vector<MarkerNode> marker_trie{1};
  RecentCache<std::vector<Token>> cache{cached_text_bytes};
};

Tokenizer::Tokenizer(const Vocabulary& vocabulary) : implementation_(std::make_unique<Implementation>(vocabulary)) {}

Tokenizer::~Tokenizer() = default;

std::vector<Token> Tokenizer::encode(std::string_view text, Markers markers) const {
  std::vector<Token> tokens;
  size_t offset = 0;
  while (const auto match = markers == Markers::parse ? find_marker(text, offset) : std::nullopt) {
    implementation_->encode_segment(text.substr(offset, match->offset - offset), tokens);
    tokens.push_back(match->token);
    offset = match->offset + match->length;
  }
  implementation_->encode_segment(text.substr(offset), tokens);
  return tokens;
}

std::string Tokenizer::decode(std::span<const Token> tokens, bool keep_special) const {
  std::string bytes;
  for (const Token token : tokens) {
    if (keep_special || !is_special(token)) bytes += piece(token);
  }
  return to_valid_utf8(bytes);
}

int Tokenizer::size() const { return implementation_->encoder.size(); }

std::string_view Tokenizer::piece(Token token) const {
  return token >= 0 && token < size() ? implementation_->encoder.piece(token) : std::string_view();
}

bool Tokenizer::is_marker(Token token) const { return implementation_->kind(token) != TokenKind::ordinary; }

bool Tokenizer::is_special(Token token) const { return implementation_->kind(token) == TokenKind::special; }

std::optional<Token> Tokenizer::marker(std::string_view text) const {
  const auto match = find_marker(text);
  return match && match->length == text.size() ? std::optional(match->token) : std::nullopt;
}

std::optional<Tokenizer::MarkerMatch> Tokenizer::find_marker(std::string_view text, size_t from) const {
  const auto& trie = implementation_->marker_trie;
  const auto& starts_marker = implementation_->starts_marker;
  for (size_t start = from; start < text.size(); ++start) {
    if (!starts_marker[static_cast<uint8_t>(text[start])]) continue;
    std::optional<MarkerMatch> longest;
    size_t node = 0;
    for (size_t end = start; end < text.size(); ++end) {
      const auto child = trie[node].children.find(text[end]);
      if (child == trie[node].children.end()) break;
      node = child->second;
      if (trie[node].token >= 0) longest = {.offset = start, .length = end + 1 - start, .token = trie[node].token};
    }
    if (longest) return longest;
  }
  return std::nullopt;
}

}  // namespace pergola
