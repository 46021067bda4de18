#include "text/grammar_compiler.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <semaphore>

#include "core/error.h"
#include "text/call_reader.h"
#include "text/grammar.h"
#include "text/grammar_text.h"
#include "text/recent_cache.h"
#include "text/time_allowance.h"
#include "text/tokenizer.h"
#include "text/tool_set.h"

// XGrammar calls this at each step; see xgrammar/CMakeLists.txt.
void pergola_grammar_step() { pergola::TimeAllowance::check(); }

namespace pergola {

namespace {

using Kind = OutputShape::Kind;

constexpr size_t longest_grammar = size_t{256} << 10;
// XGrammar recurses through a pattern's operators without a bound, and takes memory by the square of the rules.
constexpr ptrdiff_t most_pattern_operators = 1000;
constexpr size_t longest_pattern = size_t{32} << 10;
constexpr size_t most_rules = 8000;
constexpr double compiling_seconds = 2;
constexpr int most_compilations = 2;  // At once, so that they leave the engine its processors and memory.
constexpr int longest_spacing = 32;   // Without a bound, a model that wants to stop writes spaces for ever.
constexpr size_t cached_grammars = 32;
constexpr int64_t cached_mask_bytes = int64_t{128} << 20;

xgrammar::Grammar from_schema(const std::string& schema, bool any_order = false) {
  xgrammar::Grammar grammar = xgrammar::Grammar::FromJSONSchema(
      schema, /*any_whitespace=*/true, std::nullopt, std::nullopt,
      /*strict_mode=*/true, longest_spacing, /*print_converted_ebnf=*/false, any_order);
  const std::string rules = grammar.ToString();
  const std::string mended = with_escapes_in_bounded_strings(rules);
  return mended == rules ? grammar : xgrammar::Grammar::FromEBNF(mended);
}

xgrammar::Grammar from_any_schema(const Value& schema, Loosening loosening) {
  const Value looser = loosened(schema, loosening);
  const std::string text = looser.is_defined() ? to_json(looser) : "";
  if (text.empty() || text.size() > longest_grammar) throw TooCostly("it is very large");
  return from_schema(text);
}

// Keys come in any order: a model that is made to follow the schema's loses those that it would have written later.
std::string argument_rules(const Value& schema, Loosening loosening) {
  if (loosening == Loosening::outer_type) return {};
  const Value loose = loosened(schema, loosening);
  if (!loose.is_defined() || loose.weight() > longest_grammar) return {};
  try {
    return from_schema(to_json(loose), /*any_order=*/true).ToString();
  } catch (const TooCostly&) {
    throw;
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
  if (shape.text.size() > longest_grammar) fail("it is longer than {} bytes", longest_grammar);
  if (!is_valid_utf8(shape.text) || shape.text.find('\0') != std::string::npos) fail("it is not UTF-8 text");
  if (shape.kind == Kind::gbnf) return from_gbnf(shape.text);
  check_pattern(shape.text);
  // Unlike FromRegex, the macro builds an automaton, which stays fast however ambiguous the pattern is.
  return xgrammar::Grammar::FromEBNF(fmt::format(R"(root ::= Regex({}, flags=""))", to_json(shape.text)));
}

// All that the grammar of calls depends on.
std::string describe_calls(const ReplyFormat& format) {
  const ToolChoice& choice = format.tool_choice;
  std::string text = fmt::format("{} {} {} {:?}", static_cast<int>(format.call_syntax), static_cast<int>(choice.kind),
                                 choice.parallel, choice.name);
  for (const Tool& tool : format.tools->tools()) {
    text += to_json(tool.name) + (tool.schema.is_defined() ? to_json(tool.schema) : "");
  }
  return text;
}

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

  // `calls` is null if the reply has none. A schema that is faulty in its details, or too costly, is tried again in a
  // looser form.
  std::shared_ptr<Grammar> make(const OutputShape& shape, const ReplyFormat* calls) {
    const bool has_schema = shape.kind == Kind::json_schema;
    const Value schema = has_schema ? parse_json(shape.text) : Value();
    if (has_schema && !schema.is_dictionary() && schema != Value::boolean(true)) {
      fail("it is not a JSON object, or nests too deeply");
    }
    compiler();  // Indexing the vocabulary is not this grammar's time.
    compilations.acquire();
    const std::shared_ptr<void> release(nullptr, [this](void*) { compilations.release(); });

    const auto attempt = [&](Loosening loosening) {
      return TimeAllowance(compiling_seconds, 0).spend([&] {
        std::vector<xgrammar::Grammar> options;
        if (shape.kind != Kind::any)
          options.push_back(has_schema ? from_any_schema(schema, loosening) : from_shape(shape));
        if (calls != nullptr) {
          const auto convert = [&](const Value& argument) { return argument_rules(argument, loosening); };
          options.push_back(xgrammar::Grammar::FromEBNF(call_grammar(*calls, tokenizer, convert)));
        }
        return make_union(options);
      });
    };
    if (shape.kind == Kind::regex || shape.kind == Kind::gbnf) return attempt(Loosening::large_bounds);

    std::string fault;
    try {
      return attempt(Loosening::large_bounds);
    } catch (const std::exception& error) {
      fault = grammar_fault(error);
    }
    try {
      std::shared_ptr<Grammar> grammar = attempt(Loosening::all_details);
      spdlog::warn("Only a schema's structure and types are enforced: {}", fault);
      return grammar;
    } catch (const TooCostly&) {
      std::shared_ptr<Grammar> grammar = attempt(Loosening::outer_type);
      spdlog::warn("A schema is too large to enforce; its value is only held to be JSON");
      return grammar;
    }
  }

  std::shared_ptr<Grammar> make_union(const std::vector<xgrammar::Grammar>& options) {
    auto grammar = std::make_shared<Grammar>(
        Grammar{.logit_count = logit_count, .tokenizer = &tokenizer, .stop_tokens = stop_tokens});
    for (const char* newlines : {"\n", "\n\n"}) {
      if (const std::vector<Token> tokens = tokenizer.encode(newlines); tokens.size() == 1)
        grammar->padding.push_back(tokens[0]);
    }
    grammar->compiled = compiler().CompileGrammar(options.size() == 1 ? options[0] : xgrammar::Grammar::Union(options));
    xgrammar::GrammarMatcher matcher(*grammar->compiled);
    if (std::vector<uint32_t> mask(divide_up(logit_count, 32)); !fill_allowed(matcher, mask))
      fail("no text matches it");
    return grammar;
  }

  const Tokenizer& tokenizer;
  std::vector<Token> stop_tokens;
  int logit_count;
  std::once_flag prepared;
  std::optional<xgrammar::GrammarCompiler> indexed;
  std::counting_semaphore<> compilations{most_compilations};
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
  const ReplyFormat* calls = format.tools && !forbids_calls ? &format : nullptr;
  const std::string key = fmt::format("{} {} {}{}", static_cast<int>(answer.kind), answer.text.size(), answer.text,
                                      calls != nullptr ? describe_calls(format) : "");
  try {
    return self.cache.get(key, 1, [&] { return self.make(answer, calls); });
  } catch (const std::exception& error) {
    const std::string field = forces_call ? "tools" : shape.field;
    throw RequestError(field, fmt::format("{} cannot be enforced: {}", field, grammar_fault(error)));
  }
}

}  // namespace pergola
