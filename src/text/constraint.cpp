#include "text/constraint.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <mutex>
#include <optional>

#include "core/error.h"
#include "core/strings.h"
#include "text/call_reader.h"
#include "text/grammar_text.h"
#include "text/recent_cache.h"
#include "text/time_allowance.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

// XGrammar's parser calls this at each step; see xgrammar/CMakeLists.txt.
void pergola_grammar_step() { pergola::TimeAllowance::check(); }

namespace pergola {

class Grammar {
 public:
  std::optional<xgrammar::CompiledGrammar> compiled;  // Without one, all is allowed but `banned`.
  Token banned = -1;
  int logit_count = 0;
  const Tokenizer* tokenizer = nullptr;
  std::vector<Token> stop_tokens;
  std::vector<Token> padding;  // The tokens of one newline and of two, where there are such.
};

namespace {

using Kind = OutputShape::Kind;

constexpr size_t longest_grammar = size_t{256} << 10;
// XGrammar recurses through a pattern's operators without a bound, and takes memory by the square of the rules.
constexpr ptrdiff_t most_pattern_operators = 1000;
constexpr size_t longest_pattern = size_t{32} << 10;
constexpr size_t most_rules = 8000;
constexpr double burst_seconds = 3;
constexpr double seconds_per_call = 0.002;
constexpr int longest_spacing = 32;  // Without a bound, a model that wants to stop writes spaces for ever.
constexpr size_t cached_grammars = 32;
constexpr int64_t cached_mask_bytes = int64_t{128} << 20;

// XGrammar's messages start with a time and a source file.
std::string cause(const std::exception& error) {
  std::string_view text = error.what();
  if (text.starts_with('[')) text.remove_prefix(std::min(text.find(": ") + 2, text.size()));
  return to_valid_utf8(trim(text.substr(0, 300)));
}

xgrammar::Grammar from_schema(const std::string& schema, bool any_order = false) {
  xgrammar::Grammar grammar = xgrammar::Grammar::FromJSONSchema(
      schema, /*any_whitespace=*/true, std::nullopt, std::nullopt,
      /*strict_mode=*/true, longest_spacing, /*print_converted_ebnf=*/false, any_order);
  const std::string rules = grammar.ToString();
  const std::string mended = with_escapes_in_bounded_strings(rules);
  return mended == rules ? grammar : xgrammar::Grammar::FromEBNF(mended);
}

xgrammar::Grammar from_any_schema(const std::string& text) {
  const Value schema = parse_json(text);
  if (!schema.is_dictionary() && schema != Value::boolean(true)) fail("it is not a JSON object, or nests too deeply");
  std::string fault = "it is very large";
  for (const Loosening loosening : {Loosening::large_bounds, Loosening::all_details}) {
    const Value looser = loosened(schema, loosening);
    const std::string loose = looser.is_defined() ? to_json(looser) : "";
    if (loose.empty() || loose.size() > longest_grammar) continue;
    try {
      xgrammar::Grammar grammar = from_schema(loose);
      if (loosening == Loosening::all_details)
        spdlog::warn("Only a schema's structure and types are enforced: {}", fault);
      return grammar;
    } catch (const std::exception& error) {
      if (loosening == Loosening::all_details) throw;
      fault = cause(error);
    }
  }
  spdlog::warn("A schema of {} bytes is too large to enforce; the answer is only held to be JSON", text.size());
  return from_schema(to_json(schema["type"].is_string() ? Dictionary{{"type", schema["type"]}} : Dictionary()));
}

// Keys come in any order: a model that is made to follow the schema's loses those that it would have written later.
std::string argument_rules(const Value& schema) {
  const Value loose = loosened(schema, Loosening::large_bounds);
  if (!loose.is_defined() || loose.weight() > longest_grammar) return {};
  try {
    return from_schema(to_json(loose), /*any_order=*/true).ToString();
  } catch (const std::exception&) {
    return {};
  }
}

void check_pattern(std::string_view pattern) {
  const auto is_operator = [](char byte) { return std::string_view("(?*+{^$").find(byte) != std::string_view::npos; };
  if (std::ranges::count_if(pattern, is_operator) > most_pattern_operators)
    fail("the pattern has more than {} groups, repeats and anchors", most_pattern_operators);
  if (pattern.size() > longest_pattern) fail("the pattern has more than {} bytes", longest_pattern);
}

xgrammar::Grammar from_gbnf(std::string_view text) {
  xgrammar::Grammar grammar = xgrammar::Grammar::FromEBNF(std::string(without_byte_order_mark(text)));
  // Printed, each rule or repeat is one line, and no escape hides an operator of the patterns that XGrammar also takes.
  const std::string printed = grammar.ToString();
  const std::vector<std::string_view> rules = split(trim(printed), '\n');
  if (rules.size() > most_rules) fail("it has more than {} rules, groups and repeats", most_rules);
  for (const std::string_view rule : rules) {
    if (rule.find("Regex(") != rule.npos) check_pattern(rule);
  }
  return grammar;
}

xgrammar::Grammar from_shape(const OutputShape& shape) {
  if (shape.kind == Kind::json_object) return from_schema(R"({"type": "object", "additionalProperties": true})");
  if (shape.kind == Kind::json_schema) return from_any_schema(shape.text);
  if (shape.text.size() > longest_grammar) fail("it is longer than {} bytes", longest_grammar);
  if (!is_valid_utf8(shape.text) || shape.text.find('\0') != std::string::npos) fail("it is not UTF-8 text");
  if (shape.kind == Kind::gbnf) return from_gbnf(shape.text);
  check_pattern(shape.text);
  // Unlike FromRegex, the macro builds an automaton, which stays fast however ambiguous the pattern is.
  return xgrammar::Grammar::FromEBNF(fmt::format(R"(root ::= Regex({}, flags=""))", to_json(shape.text)));
}

// Returns whether any token is allowed.
bool fill(xgrammar::GrammarMatcher& matcher, std::span<uint32_t> mask) {
  int64_t words = std::ssize(mask);
  DLTensor tensor{
      .data = mask.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words};
  matcher.FillNextTokenBitmask(&tensor);
  return std::ranges::any_of(mask, std::identity());
}

void allow(std::span<uint32_t> mask, Token token) { mask[token / 32] |= 1U << (token % 32); }

}  // namespace

struct GrammarCompiler::Implementation {
  xgrammar::GrammarCompiler& compiler() {
    std::call_once(prepared, [&] {
      std::vector<std::string> pieces(std::min(tokenizer.size(), logit_count));
      for (Token token = 0; token < std::ssize(pieces); ++token) {
        if (!tokenizer.is_special(token)) pieces[token] = tokenizer.piece(token);
      }
      // Masks are made when first needed, so compiling is quick and a large schema pays only for what is written.
      indexed.emplace(xgrammar::TokenizerInfo(pieces, xgrammar::VocabType::RAW, logit_count, stop_tokens),
                      /*max_threads=*/1,
                      /*cache_enabled=*/true, cached_mask_bytes, /*enable_dynamic_compilation=*/true);
    });
    return *indexed;  // NOLINT(bugprone-unchecked-optional-access)
  }

  std::shared_ptr<Grammar> make(const OutputShape& shape, const std::string& calls) {
    auto grammar = std::make_shared<Grammar>(
        Grammar{.logit_count = logit_count, .tokenizer = &tokenizer, .stop_tokens = stop_tokens});
    for (const char* newlines : {"\n", "\n\n"}) {
      if (const std::vector<Token> tokens = tokenizer.encode(newlines); tokens.size() == 1)
        grammar->padding.push_back(tokens[0]);
    }
    std::vector<xgrammar::Grammar> options;
    if (shape.kind != Kind::any) options.push_back(from_shape(shape));
    if (!calls.empty()) options.push_back(xgrammar::Grammar::FromEBNF(calls));
    grammar->compiled = compiler().CompileGrammar(options.size() == 1 ? options[0] : xgrammar::Grammar::Union(options));
    xgrammar::GrammarMatcher matcher(*grammar->compiled);
    if (std::vector<uint32_t> mask(divide_up(logit_count, 32)); !fill(matcher, mask)) fail("no text matches it");
    return grammar;
  }

  const Tokenizer& tokenizer;
  std::vector<Token> stop_tokens;
  int logit_count;
  std::once_flag prepared;
  std::optional<xgrammar::GrammarCompiler> indexed;
  RecentCache<Grammar> cache{cached_grammars};
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, std::vector<Token> stop_tokens, int logit_count)
    : implementation_(new Implementation{tokenizer, std::move(stop_tokens), logit_count}) {}

GrammarCompiler::~GrammarCompiler() = default;

void GrammarCompiler::prepare() const { implementation_->compiler(); }

std::shared_ptr<const Grammar> GrammarCompiler::compile(const OutputShape& shape, const ReplyFormat& format) const {
  Implementation& self = *implementation_;
  const ToolChoice::Kind choice = format.tool_choice.kind;
  const bool forbids_calls = format.tools && choice == ToolChoice::Kind::none;
  const bool forces_call = format.tools && !forbids_calls && choice != ToolChoice::Kind::automatic;
  const std::optional<Token> open_tag = self.tokenizer.marker(call_open_tag);
  if (shape.kind == Kind::any && !forces_call) {
    if (!forbids_calls || !open_tag) return nullptr;
    return std::make_shared<Grammar>(Grammar{.banned = *open_tag, .logit_count = self.logit_count});
  }

  const OutputShape& answer = forces_call ? OutputShape() : shape;
  const std::string calls = format.tools && !forbids_calls ? call_grammar(format, self.tokenizer, argument_rules) : "";
  const std::string key = fmt::format("{} {} {}{}", static_cast<int>(answer.kind), calls.size(), calls, answer.text);
  try {
    return self.cache.get(
        key, 1, [&] { return TimeAllowance(burst_seconds, 0).spend([&] { return self.make(answer, calls); }); });
  } catch (const std::exception& error) {
    const std::string field = forces_call ? "tools" : shape.field;
    throw RequestError(field, fmt::format("{} cannot be enforced: {}", field, cause(error)));
  }
}

class Constraint::Implementation {
 public:
  Implementation(std::shared_ptr<const Grammar> grammar, const ReplyFormat& format)
      : grammar_(std::move(grammar)),
        think_open_(format.think_open),
        think_close_(format.think_close),
        padded_(format.padded) {
    Place start;
    if (format.thinking == ThinkingStart::inside) start.phase = Phase::thinking;
    if (format.thinking == ThinkingStart::optional) start.phase = Phase::undecided;
    places_.push_back(start);
    if (!grammar_->compiled) return;
    guarded([&] {
      matcher_.emplace(*grammar_->compiled);
      // A prefill that breaks the grammar is left as an introduction to the answer.
      return format.answer_prefix.empty() || matcher_->AcceptString(format.answer_prefix);
    });
  }

  bool accept(Token token) {
    const Place place = places_.back();
    const auto newlines = std::ranges::find(grammar_->padding, token) - grammar_->padding.begin() + 1;
    Place next;
    if (place.phase == Phase::thinking) {
      next = token == think_close_ ? Place{.padding_left = padded_ ? 2 : 0} : place;
    } else if (place.phase == Phase::undecided && token == think_open_) {
      next.phase = Phase::thinking;
    } else if (newlines <= std::min<ptrdiff_t>(place.padding_left, std::ssize(grammar_->padding))) {
      next.padding_left = place.padding_left - static_cast<int>(newlines);
    } else if (matcher_) {
      next.matched = match(token);
      if (!next.matched && failure_.empty() && !(is_stop(token) && at_dead_end())) return false;
    } else if (token == grammar_->banned) {
      return false;
    }
    places_.push_back(next);
    return true;
  }

  void rewind(int count) {
    int matched = 0;
    for (; count > 0 && places_.size() > 1; --count) {
      matched += places_.back().matched ? 1 : 0;
      places_.pop_back();
    }
    if (matcher_ && matched > 0) matcher_->Rollback(matched);
  }

  const std::string& failure() const { return failure_; }
  int mask_words() const { return divide_up(grammar_->logit_count, 32); }

  bool fill_mask(std::span<uint32_t> mask) {
    const Place place = places_.back();
    if (place.phase == Phase::thinking || (matcher_ && matcher_->IsTerminated())) return false;
    const int words = mask_words();
    if (std::ssize(mask) < words) fail("a mask needs {} words", words);
    if (!grammar_->compiled) {
      std::ranges::fill(mask, ~0U);
      mask[grammar_->banned / 32] ^= 1U << (grammar_->banned % 32);
      return true;
    }
    // A grammar may lead where nothing can follow. Then, as after a failure, the reply can only end.
    if (!guarded([&] { return fill(*matcher_, mask.first(words)); })) {
      std::ranges::fill(mask, 0);
      for (const Token token : grammar_->stop_tokens) allow(mask, token);
    }
    if (place.phase == Phase::undecided) allow(mask, think_open_);
    for (int index = 0; index < std::min<ptrdiff_t>(place.padding_left, std::ssize(grammar_->padding)); ++index) {
      allow(mask, grammar_->padding[index]);
    }
    return true;
  }

 private:
  enum class Phase : uint8_t { undecided, thinking, answer };

  // The state after a token, beside the matcher's own.
  struct Place {
    Phase phase = Phase::answer;
    int padding_left = 0;  // The newlines that may still follow the end of thinking.
    bool matched = false;  // The matcher took this token.
  };

  // Other replies share this thread, so a grammar that is too slow, or that breaks the matcher, ends only its own.
  template <typename Work>
  bool guarded(const Work& work) {
    if (!failure_.empty()) return false;
    try {
      return allowance_.spend(work);
    } catch (const std::exception& error) {
      failure_ = "the output's grammar cannot be enforced: " + cause(error);
      matcher_.reset();
      return false;
    }
  }

  bool is_stop(Token token) const {
    return std::ranges::find(grammar_->stop_tokens, token) != grammar_->stop_tokens.end();
  }

  // XGrammar would print a warning for each token that has no text, and drafts may well be such.
  bool match(Token token) {
    const bool has_text = !grammar_->tokenizer->piece(token).empty() && !grammar_->tokenizer->is_special(token);
    return (has_text || is_stop(token)) && !matcher_->IsTerminated() &&
           guarded([&] { return matcher_->AcceptToken(token); });
  }

  bool at_dead_end() {
    std::vector<uint32_t> mask(mask_words());
    return !matcher_->IsTerminated() && !guarded([&] { return fill(*matcher_, mask); });
  }

  std::shared_ptr<const Grammar> grammar_;
  Token think_open_;
  Token think_close_;
  bool padded_;
  std::optional<xgrammar::GrammarMatcher> matcher_;
  std::vector<Place> places_;
  TimeAllowance allowance_{burst_seconds, seconds_per_call};
  std::string failure_;
};

Constraint::Constraint(std::shared_ptr<const Grammar> grammar, const ReplyFormat& format)
    : implementation_(std::make_unique<Implementation>(std::move(grammar), format)) {}
Constraint::Constraint(Constraint&&) noexcept = default;
Constraint& Constraint::operator=(Constraint&&) noexcept = default;
Constraint::~Constraint() = default;

bool Constraint::accept(Token token) { return implementation_->accept(token); }
void Constraint::rewind(int count) { implementation_->rewind(count); }
const std::string& Constraint::failure() const { return implementation_->failure(); }
int Constraint::mask_words() const { return implementation_->mask_words(); }
bool Constraint::fill_mask(std::span<uint32_t> mask) { return implementation_->fill_mask(mask); }

}  // namespace pergola
