// A JSON object with a `schema`, `tools`, a `regex` or `gbnf`. The grammar is compiled, and its masks are followed.
// Words: src/text/grammar_text.cpp src/text/tool_set.cpp
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "driver/fuzzer.h"
#include "text/constraint.h"
#include "text/models.h"

namespace pergola::testing {
namespace {

using Kind = OutputShape::Kind;

// Half of the time it looks among the single bytes, where the tokens that close things are.
void follow_masks(Constraint& constraint, uint64_t seed) {
  std::array<uint32_t, logit_count / 32> mask{};
  for (int step = 0; step < 24 && constraint.fill_mask(mask); ++step) {
    auto token = static_cast<Token>(random_bits(seed, step) % (step % 2 == 0 ? logit_count : 96));
    ASSERT_TRUE(std::ranges::any_of(mask, std::identity()));
    while ((mask[token / 32] >> token % 32 & 1) == 0) token = (token + 1) % logit_count;
    ASSERT_TRUE(constraint.accept(token)) << "a mask allowed token " << token;
    if (small_tokenizer().is_special(token)) return;
    if (step % 5 == 4) constraint.rewind(2);
  }
}

}  // namespace

std::vector<std::string> seeds() {
  return {
      R"({"tools": )" + std::string(tools_json) + "}",
      R"({"tools": [{"name": "f", "parameters": {"required": ["a"], "properties": {"a": {"type": "array",
              "items": {"type": "string", "maxLength": 4}}, "b": {"const": "c"}}}}]})",
      R"({"schema": {"type": "object", "required": ["a"], "additionalProperties": false, "properties": {
              "a": {"type": "string", "minLength": 1, "maxLength": 40}, "b": {"enum": [1, "c", null]}}}})",
      R"({"schema": {"$ref": "#/$defs/a", "$defs": {"a": {"anyOf": [{"type": "null"},
              {"type": "array", "minItems": 1, "maxItems": 3, "items": {"$ref": "#/$defs/a"}}]}}}})",
      R"({"schema": {"type": "array", "prefixItems": [{"type": "integer", "minimum": -5, "maximum": 70},
              {"type": "number", "exclusiveMinimum": 0.5}, {"type": "integer", "multipleOf": 3}]}})",
      R"({"schema": {"patternProperties": {"^a+$": {"type": "string", "format": "date"}}, "maxProperties": 2}})",
      R"({"schema": {"type": "string", "pattern": "^[a-c]{2,3}(x|y)$"}})",
      R"({"regex": "^(\\d{1,3}|[a-f]+)*\\.(?:x|y)?\\s\\w{2,}$"})",
      R"({"gbnf": "root ::= item (\",\" item){0,4}\nitem ::= [^,\\n]+ | \"(\" root \")\" | \"\\u00e9\"? # c"})",
      R"json({"gbnf": "root ::= Token(5, 7) ExcludeToken(9) Regex(\"a+\") text\ntext ::= TagDispatch((\"a\", b))\nb ::= \"c\" (=\"d\")"})json"};
}

void try_input(std::string_view input) {
  static const GrammarCompiler compiler(small_tokenizer(), small_assets().stop_tokens, logit_count);
  const Value request = parse_json(input);
  OutputShape shape;
  if (request["schema"].is_defined()) shape = {Kind::json_schema, to_json(request["schema"])};
  if (request["regex"].is_defined()) shape = {Kind::regex, request["regex"].as_string()};
  if (request["gbnf"].is_defined()) shape = {Kind::gbnf, request["gbnf"].as_string()};
  ReplyFormat format;
  if (request["tools"].is_defined() && !request["tools"].as_list().empty()) {
    format = {.call_syntax = static_cast<CallSyntax>(1 + input.size() % 3),
              .tools = std::make_shared<ToolSet>(request["tools"].as_list()),
              .tool_choice = {ToolChoice::Kind::required}};
  }
  const std::shared_ptr<const Grammar> grammar = compiler.compile(shape, format);
  if (!grammar) return;
  Constraint constraint(grammar, format);
  follow_masks(constraint, seed_of(input));
}

}  // namespace pergola::testing
