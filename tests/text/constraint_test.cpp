#include "text/constraint.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <random>

#include "core/error.h"
#include "models.h"
#include "text/reply_parser.h"

namespace pergola::testing {
namespace {

using Kind = OutputShape::Kind;
using Mask = std::array<uint32_t, logit_count / 32>;

const GrammarCompiler& compiler() {
  static const GrammarCompiler instance(small_tokenizer(), small_assets().stop_tokens, logit_count);
  return instance;
}

bool has(const Mask& mask, Token token) { return (mask[token / 32] >> (token % 32) & 1) != 0; }

Mask mask_of(Constraint& constraint) {
  Mask mask{};
  if (!constraint.fill_mask(mask)) mask.fill(~0U);
  return mask;
}

// Whether the whole reply, and then its end, is allowed.
bool allows(const OutputShape& shape, const std::string& reply, const ReplyFormat& format = {}) {
  Constraint constraint(compiler().compile(shape, format), format);
  return std::ranges::all_of(small_tokenizer().encode(reply + "<|im_end|>"), [&](Token token) {
    const bool in_mask = has(mask_of(constraint), token);
    EXPECT_EQ(constraint.accept(token), in_mask) << reply;
    return in_mask;
  });
}

OutputShape schema(const std::string& text) { return {Kind::json_schema, text, "json_schema"}; }

const OutputShape person = schema(R"({"type": "object", "required": ["name", "age"],
  "properties": {"name": {"type": "string", "maxLength": 5}, "age": {"type": "integer", "minimum": 0}}})");

ReplyFormat without_tools(ThinkingStart thinking, CallSyntax syntax = CallSyntax::framed_xml) {
  ReplyFormat format = reply_format(thinking, syntax);
  format.tools = nullptr;
  return format;
}

TEST(Constraints, HoldTheAnswerToItsShape) {
  EXPECT_TRUE(allows(person, R"({"name": "Zoë", "age": 3})"));
  EXPECT_TRUE(allows(person, "{\n  \"name\":\"\",\n  \"age\":0\n}"));
  for (const char* reply :
       {R"({"name": "Zoë"})", R"({"name": "toolong", "age": 3})", R"({"name": "a", "age": -1})", "{{", ""}) {
    EXPECT_FALSE(allows(person, reply)) << reply;
  }
  EXPECT_TRUE(allows(person, R"({"name": "a\n\"\u00e9b", "age": 3})"));
  EXPECT_FALSE(allows(person, "{\"name\": \"\t\", \"age\": 3}"));
  EXPECT_TRUE(allows(schema(R"({"type": "string", "minLength": 1})"), R"("a\nb")"));
  EXPECT_FALSE(allows(schema(R"({"type": "string", "minLength": 1})"), R"("")"));
  const OutputShape longer = schema(R"({"type": "string", "minLength": 3, "maxLength": 40})");
  EXPECT_TRUE(allows(longer, to_json("é\n" + std::string(37, '1'))));
  EXPECT_TRUE(allows(longer, to_json(std::string(40, '1'))));
  EXPECT_FALSE(allows(longer, to_json(std::string(41, '1'))));
  EXPECT_FALSE(allows(longer, to_json("\n\n")));
  EXPECT_TRUE(allows({Kind::json_object}, R"({"a": [1, {"b": null}]})"));
  EXPECT_FALSE(allows({Kind::json_object}, "[1]"));
  EXPECT_TRUE(allows(schema(R"({"type": "object"})"), R"({"a": 1})"));
  EXPECT_TRUE(allows(schema(R"({"type": "array"})"), "[1, []]"));
  EXPECT_TRUE(allows({Kind::regex, R"(\d{2}-(a|b))"}, "12-b"));
  EXPECT_FALSE(allows({Kind::regex, R"(\d{2}-(a|b))"}, "12-"));
  EXPECT_TRUE(allows({Kind::gbnf, "\uFEFF# Note\r\nroot ::= my-word+\r\nmy-word ::= \"yes\" | \"no\"\r\n"}, "noyes"));
  EXPECT_FALSE(allows({Kind::gbnf, R"(root ::= [^a]*)"}, "<|im_start|>"));
  EXPECT_EQ(compiler().compile({}, reply_format(ThinkingStart::inside)), nullptr);
  EXPECT_EQ(compiler().compile(person, {}), compiler().compile(person, {}));
}

TEST(Constraints, EndTheReplyAtADeadEnd) {
  EXPECT_TRUE(allows({Kind::gbnf, "root ::= \"1\" stuck | \"2\"\nstuck ::= stuck"}, "1"));
}

TEST(Constraints, GiveUpOnAGrammarThatWouldStallTheEngine) {
  Constraint constraint(compiler().compile({Kind::gbnf, "root ::= root root root | [^] | \"\""}, {}), {});
  const Token letter = small_tokenizer().encode("a")[0];
  for (int count = 0; count < 2000 && has(mask_of(constraint), letter); ++count) ASSERT_TRUE(constraint.accept(letter));
  EXPECT_THAT(constraint.failure(), ::testing::HasSubstr("too long"));
  constraint.rewind(2);
  EXPECT_TRUE(has(mask_of(constraint), marker("<|im_end|>")));
  EXPECT_TRUE(constraint.accept(marker("<|im_end|>")));

  std::string words;
  for (int count = 0; count < 300; ++count) words += "hello world ";
  EXPECT_TRUE(allows({Kind::regex, R"(^(\w+\s?)+$)"}, words));
}

TEST(Constraints, StartWhereThinkingEnds) {
  const std::string answer = R"({"name": "a", "age": 3})";
  EXPECT_TRUE(allows(person, "Free {{ text\n</think>\n\n" + answer, without_tools(ThinkingStart::inside)));
  EXPECT_TRUE(allows(person, "</think>" + answer, without_tools(ThinkingStart::inside)));
  EXPECT_FALSE(allows(person, "</think>\n\n\n" + answer, without_tools(ThinkingStart::inside)));
  EXPECT_FALSE(allows(person, "</think>\n\nFree", without_tools(ThinkingStart::inside)));
  const ReplyFormat mimo = without_tools(ThinkingStart::optional, CallSyntax::bare_xml);
  EXPECT_TRUE(allows(person, "<think>Hm</think>" + answer, mimo));
  EXPECT_TRUE(allows(person, answer, mimo));
  EXPECT_TRUE(allows(person, answer.substr(3), {.answer_prefix = answer.substr(0, 3)}));
}

TEST(Constraints, AreCopiedWithTheirPlace) {
  const ReplyFormat format{.answer_prefix = R"({"name": "a", "age")"};
  Constraint first(compiler().compile(person, format), format);
  Constraint second(first);
  const Mask before = mask_of(first);
  ASSERT_TRUE(first.accept(small_tokenizer().encode(":")[0]));
  EXPECT_NE(mask_of(first), before);
  EXPECT_EQ(mask_of(second), before);
}

TEST(Constraints, AreUnchangedByDraftsThatAreTakenBack) {
  const ReplyFormat format = without_tools(ThinkingStart::inside);
  Constraint plain(compiler().compile(person, format), format);
  Constraint drafting(compiler().compile(person, format), format);
  const std::vector<Token> reply = small_tokenizer().encode("Hm\n</think>\n\n{\"name\": \"a\", \"age\": 3}<|im_end|>");
  std::mt19937 random(3);
  for (size_t position = 0; position < reply.size(); ++position) {
    int accepted = 0;
    for (size_t ahead = position; ahead < std::min(position + 8, reply.size()); ++ahead) {
      if (drafting.accept(static_cast<Token>(random() % logit_count))) drafting.rewind(1);
      ASSERT_TRUE(drafting.accept(reply[ahead]));
      mask_of(drafting);
      ++accepted;
    }
    drafting.rewind(accepted);
    ASSERT_EQ(mask_of(drafting), mask_of(plain));
    ASSERT_TRUE(plain.accept(reply[position]) && drafting.accept(reply[position]));
  }
}

TEST(Constraints, EnforceTheToolChoiceInAnyOrderOfParameters) {
  const auto read = [](const std::string& first, const std::string& second) {
    return "<tool_call>\n<function=read>\n<parameter=" + first + ">\n1\n</parameter>\n<parameter=" + second +
           ">\n2\n</parameter>\n</function>\n</tool_call>";
  };
  const std::string ping = "<tool_call>\n<function=ping>\n</function>\n</tool_call>";
  ReplyFormat format = reply_format(ThinkingStart::never);
  EXPECT_TRUE(allows(person, ping, format));
  format.tool_choice.kind = ToolChoice::Kind::required;
  EXPECT_TRUE(allows({}, read("start", "count") + "\n" + read("count", "start"), format));
  EXPECT_TRUE(
      allows({},
             "<tool_call>\n<function=write>\n<parameter=text>\n<a>\"é\n</parameter>\n<parameter=path>\n\n</parameter>\n"
             "</function>\n</tool_call>",
             format));
  for (const std::string& reply :
       {std::string("Prose"), std::string(), read("count", "count"), read("unit", "start")}) {
    EXPECT_FALSE(allows({}, reply, format)) << reply;
  }
  format.tool_choice.parallel = false;
  EXPECT_FALSE(allows({}, ping + "\n" + ping, format));
  format.tool_choice = {ToolChoice::Kind::named, "read"};
  EXPECT_FALSE(allows({}, ping, format));
  format.tool_choice.kind = ToolChoice::Kind::none;
  EXPECT_FALSE(allows({}, ping, format));
  EXPECT_TRUE(allows({}, "Prose", format));
}

TEST(Constraints, HoldAForcedCallToItsNestedSchema) {
  const Value tools = parse_json(R"([{"name": "edit", "parameters": {"required": ["edits"],
    "properties": {"edits": {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/root"}}, "broken": {"type": "array", "items": {"type": "nonesuch"}}},
    "$defs": {"root": {"type": "object", "required": ["root", "line"], "properties": {"root": {"enum": ["root [\"", "é"]},
      "line": {"type": "integer"}, "id": {"type": "string", "pattern": "^[a-c\\]]+$"}, "note": {"type": "string", "maxLength": 300}}}}}}])");
  const ReplyFormat format{.call_syntax = CallSyntax::bare_xml,
                           .tools = std::make_shared<ToolSet>(tools.as_list()),
                           .tool_choice = {ToolChoice::Kind::named, "edit"}};
  const auto allows_edits = [&](const std::string& edits) {
    return allows({}, "<tool_call><function=edit><parameter=edits>" + edits + "</parameter></function></tool_call>",
                  format);
  };
  EXPECT_TRUE(
      allows_edits(R"([{"line": 1, "root": "root [\""}, {"root": "é", "id": "a]", "note": "Zoë\n", "line": 2}])"));
  for (const char* edits :
       {"[]", "[1]", R"([{"line": "1", "root": "é"}])", R"([{"line": 1, "root": "é", "id": "d"}])"}) {
    EXPECT_FALSE(allows_edits(edits)) << edits;
  }
}

// Follows the masks at random, leaning towards the tokens that close things.
std::vector<Token> random_reply(Constraint& constraint, std::mt19937& random, size_t longest) {
  const std::vector<Token> closers = small_tokenizer().encode("\"}]\n<|im_end|>");
  const std::vector<Token> tag = small_tokenizer().encode("\n</parameter>");
  std::vector<Token> reply;
  while (reply.size() < longest && (reply.empty() || !small_tokenizer().is_special(reply.back()))) {
    const Mask mask = mask_of(constraint);
    std::vector<Token> allowed;
    for (Token token = 0; token < logit_count; ++token) {
      if (has(mask, token)) allowed.push_back(token);
    }
    if (allowed.empty()) break;
    const Token closer = closers[random() % closers.size()];
    std::vector<Token> next = {has(mask, closer) ? closer : allowed[random() % allowed.size()]};
    if (allowed.size() > 1000 && has(mask, tag[0]) && random() % 3 == 0) next = tag;
    for (const Token token : next) {
      if (!constraint.accept(token)) break;
      reply.push_back(token);
    }
  }
  return reply;
}

TEST(Constraints, ForceOnlyCallsThatTheParserReads) {
  std::mt19937 random(4);
  for (const CallSyntax syntax : {CallSyntax::framed_xml, CallSyntax::bare_xml, CallSyntax::json}) {
    ReplyFormat format = reply_format(ThinkingStart::never, syntax);
    format.tool_choice.kind = ToolChoice::Kind::required;
    for (int round = 0; round < 25; ++round) {
      Constraint constraint(compiler().compile({}, format), format);
      const std::vector<Token> reply = random_reply(constraint, random, 5000);
      ReplyParser parser(small_tokenizer(), format);
      std::vector<ReplyEvent> events;
      for (const Token token : reply) parser.push(token, events);
      parser.finish(false, events);
      ASSERT_TRUE(parser.finished_call_count() > 0 && std::ssize(events) == 3 * parser.finished_call_count())
          << small_tokenizer().decode(reply);
      const Value arguments = parse_json(events[1].text);
      for (const Parameter& parameter : format.tools->find(events[0].text)->parameters) {
        EXPECT_TRUE(!parameter.required || arguments[parameter.name].is_defined()) << events[1].text;
      }
    }
  }
}

TEST(Constraints, LoosenWhatCannotBeEnforced) {
  EXPECT_TRUE(allows(schema(R"({"type": "string", "maxLength": 50000})"), R"("abc")"));
  const OutputShape lookahead = schema(R"({"type": "array", "items": {"type": "string", "pattern": "(?<=a)(b)\\1"}})");
  EXPECT_TRUE(allows(lookahead, R"(["x"])"));
  EXPECT_FALSE(allows(lookahead, "[1]"));
  std::string choices = "0";
  for (int value = 1; value < 100'000; ++value) choices += "," + std::to_string(value);
  EXPECT_TRUE(allows(schema(R"({"type": "integer", "enum": [)" + choices + "]}"), "5"));

  const std::string deep = std::string(60'000, '(') + "a" + std::string(60'000, ')');
  EXPECT_TRUE(allows(schema(R"({"type": "string", "pattern": ")" + deep + "\"}"), R"("b")"));
  for (const int length : {990, 5000}) {
    std::string chain = R"({"$ref": "#/$defs/0", "$defs": {)";
    for (int index = 0; index < length; ++index) {
      chain +=
          "\"" + std::to_string(index) + R"(": {"items": {"$ref": "#/$defs/)" + std::to_string(index + 1) + "\"}},";
    }
    EXPECT_TRUE(allows(schema(chain + "\"" + std::to_string(length) + "\": {}}}"), "[[]]"));
  }

  std::string properties;
  for (int index = 0; index < 100; ++index) properties += (index > 0 ? ",\"" : "\"") + std::to_string(index) + "\": {}";
  Value::List tools;
  for (int index = 0; index < 200; ++index) {
    tools.push_back(parse_json(R"({"name": "t)" + std::to_string(index) + R"(", "parameters": {"properties": {)" +
                               properties + "}}}"));
  }
  const ReplyFormat format{.call_syntax = CallSyntax::bare_xml,
                           .tools = std::make_shared<ToolSet>(tools),
                           .tool_choice = {ToolChoice::Kind::required}};
  EXPECT_TRUE(allows({}, "<tool_call><function=t7><parameter=9>a</parameter></function></tool_call>", format));
}

TEST(Constraints, RefuseWhatIsMalformed) {
  for (const OutputShape& shape : std::vector<OutputShape>{schema("{"),
                                                           schema("5"),
                                                           schema(R"({"type": "nonesuch"})"),
                                                           {Kind::regex, "(a"},
                                                           {Kind::gbnf, "root ::= b"},
                                                           {Kind::gbnf, "root ::= " + std::string(100'000, '(')},
                                                           {Kind::regex, std::string(1 << 20, 'a')},
                                                           {Kind::gbnf, "root ::= root"},
                                                           schema(R"({"$ref": "#"})")}) {
    EXPECT_THROW(compiler().compile(shape, {}), RequestError) << shape.text.substr(0, 50);
  }
}

TEST(Constraints, RefuseWhatWouldExhaustTheStackOrTheMemory) {
  const auto nested = [](size_t depth) { return std::string(depth, '(') + "a" + std::string(depth, ')'); };
  std::string options = "root ::=";
  for (int count = 0; count < 50'000; ++count) options += " [a]?";
  EXPECT_TRUE(allows({Kind::regex, nested(1000)}, "a"));
  for (const OutputShape& shape : std::vector<OutputShape>{{Kind::regex, nested(1001)},
                                                           {Kind::regex, nested(60'000)},
                                                           {Kind::regex, std::string(40'000, '.')},
                                                           {Kind::regex, "a" + std::string(100'000, '?')},
                                                           {Kind::gbnf, "root ::= Regex(\"" + nested(60'000) + "\")"},
                                                           {Kind::gbnf, options}}) {
    EXPECT_THAT([&] { compiler().compile(shape, {}); },
                ::testing::ThrowsMessage<RequestError>(::testing::HasSubstr("more than")));
  }
}

std::string repeated(const std::string& text, int count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

// Each is within every limit of size, and would keep XGrammar's compiler busy for many times the limit.
TEST(Constraints, GiveUpOnWhatTakesLongToCompile) {
  std::string root = "root ::= \"a\"";
  std::string rules;
  for (int index = 0; index < 3000; ++index) {
    root += " r" + std::to_string(index);
    rules += fmt::format("\nr{0} ::= Regex(\"{1}{0}\")", index, repeated("(.{99}a){9}", 4));
  }
  EXPECT_THAT([&] { compiler().compile({Kind::gbnf, root + rules}, {}); },
              ::testing::ThrowsMessage<RequestError>(::testing::HasSubstr("too long")));

  Value::List items = {Dictionary{{"type", "string"}}};
  for (int index = 0; index < 1500; ++index) {
    items.emplace_back(
        Dictionary{{"type", "string"}, {"pattern", repeated("(.{0,100}a){0,100}", 4) + std::to_string(index)}});
  }
  const Value list = Dictionary{{"type", "array"}, {"prefixItems", items}};
  const auto allows_start = [](const OutputShape& shape, const ReplyFormat& format, const std::string& start) {
    Constraint constraint(compiler().compile(shape, format), format);
    return std::ranges::all_of(small_tokenizer().encode(start), [&](Token token) { return constraint.accept(token); });
  };
  EXPECT_TRUE(allows_start(schema(to_json(list)), {}, R"(["a")"));
  EXPECT_FALSE(allows_start(schema(to_json(list)), {}, "[1"));
  const Value tool = Dictionary{{"name", "f"}, {"parameters", Dictionary{{"properties", Dictionary{{"a", list}}}}}};
  const ReplyFormat format{.call_syntax = CallSyntax::bare_xml,
                           .tools = std::make_shared<ToolSet>(Value::List{tool}),
                           .tool_choice = {ToolChoice::Kind::required}};
  EXPECT_TRUE(allows_start({}, format, R"(<tool_call><function=f><parameter=a>["a")"));
}

TEST(Constraints, RefuseToolsWhoseReferencesMultiply) {
  const auto tools = [](int count) {
    Dictionary properties;
    while (count-- > 0) properties.set(std::to_string(count), Dictionary{{"$ref", "#/list"}});
    const Dictionary parameters{{"properties", properties}, {"list", Dictionary{{"enum", Value::List(10'000, "a")}}}};
    return Value::List{Dictionary{{"name", "f"}, {"parameters", parameters}}};
  };
  EXPECT_EQ(ToolSet(tools(100)).tools()[0].parameters.size(), 100U);
  EXPECT_THROW(ToolSet{tools(100'000)}, RequestError);
}

TEST(Constraints, AnswerMutatedGrammarsWithMasksOrAnError) {
  const std::vector<OutputShape> seeds = {
      person,
      schema(
          R"({"$defs": {"a": {"anyOf": [{"type": "null"}, {"type": "array", "maxItems": 3, "items": {"$ref": "#/$defs/a"}}]}},
                 "properties": {"b": {"$ref": "#/$defs/a"}, "c": {"enum": [1, "d"]}, "e": {"type": "string", "pattern": "^a+$"}}})"),
      {Kind::regex, R"(^(\d{1,3}|[a-f]+)*\.(?:x|y)?\s\w{2,}$)"},
      {Kind::gbnf, "root ::= item (\",\" item){0,4}\nitem ::= [^,\\n]+ | \"(\" root \")\" | \"\\u00e9\"?"}};
  std::mt19937 random(5);
  int compiled = 0;
  for (int round = 0; round < 2000; ++round) {
    OutputShape shape = seeds[round % seeds.size()];
    shape.text.replace(random() % shape.text.size(), random() % 5,
                       shape.text.substr(random() % shape.text.size(), random() % 5));
    try {
      Constraint constraint(compiler().compile(shape, {}), {});
      random_reply(constraint, random, 8);
      ++compiled;
    } catch (const RequestError& error) {
      ASSERT_THAT(error.what(), ::testing::HasSubstr("cannot be enforced"));
    }
  }
  EXPECT_GT(compiled, 200);
}

}  // namespace
}  // namespace pergola::testing
