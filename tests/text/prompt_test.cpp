#include <gmock/gmock.h>

#include <random>
#include <thread>

#include "core/error.h"
#include "core/strings.h"
#include "models.h"
#include "support/paths.h"
#include "text/jinja/template.h"
#include "text/reply_parser.h"
#include "text/utf8.h"

namespace pergola::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

std::vector<Token> ids_of(const Value& list) {
  std::vector<Token> ids;
  for (const Value& id : list.as_list()) ids.push_back(static_cast<Token>(id.as_integer()));
  return ids;
}

TEST(Fixtures, GiveTheRecordedPromptsAndTokens) {
  SKIP_UNLESS_PRESENT(shared_path("fixtures"));
  for (const std::string model : {"dense", "moe"}) {
    const TextAssets assets = open_checkpoint(shared_path("fixtures/" + model + "-bf16"))->read_text_assets();
    const Tokenizer tokenizer(assets.vocabulary);
    const ChatFormat format(tokenizer, assets);
    const std::string lines = read_text(shared_path("fixtures/expected/" + model + "-chats.jsonl"));
    for (const std::string_view line : split(trim(lines), '\n')) {
      const Value chat = parse_json(line);
      const std::vector<Token> ids = ids_of(chat["prompt_ids"]);
      Conversation conversation = conversation_from(chat);
      for (Part& part : conversation.messages.back().parts) {
        part.image_token_count = static_cast<int>(std::ranges::count(ids, tokenizer.marker("<|image_pad|>")));
      }
      const Prompt prompt = format.build_prompt(conversation);
      EXPECT_EQ(prompt.text, chat["prompt"].as_string());
      EXPECT_EQ(prompt.tokens, ids);
      EXPECT_EQ(prompt.reply.thinking == ThinkingStart::inside, chat["thinking"].truthy());
    }
    const Value passage = parse_json(read_text(shared_path("fixtures/expected/passage.json")));
    EXPECT_EQ(tokenizer.encode(passage["text"].as_string()), ids_of(passage["ids"]));
  }
}

TEST(Tokenizer, ReadsBrokenBytesAsReplacements) {
  const Tokenizer& tokenizer = small_tokenizer();
  EXPECT_EQ(tokenizer.decode(tokenizer.encode("a\xFF\xE2\x82 b\xED\xA0\x80")), "a\uFFFD\uFFFD b\uFFFD");
  EXPECT_EQ(tokenizer.decode(std::vector<Token>{-1, logit_count - 1, marker("<|im_end|>"), marker("<think>")}, false),
            "<think>");
}

TEST(Tokenizer, TakesLongRunsInItsStride) {
  const Tokenizer& tokenizer = small_tokenizer();
  for (const std::string unit : {" ", "ab", "\n ", "<|im_", "\u0316\u0301"}) {
    std::string text;
    while (text.size() < 500'000) text += unit;
    EXPECT_EQ(tokenizer.decode(tokenizer.encode(text)).size(), text.size());
  }
}

TEST(Tokenizer, GivesEachThreadTheSameTokens) {
  const std::string text = read_text(source_path("LICENSE")) + "<|im_end|>" + read_text(source_path("CMakeLists.txt"));
  const std::vector<Token> expected = small_tokenizer().encode(text);
  const Tokenizer fresh(small_assets().vocabulary);
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) thread = std::jthread([&] { EXPECT_EQ(fresh.encode(text), expected); });
}

std::string render(const std::string& source) { return jinja::Template(source).render({}); }

std::string repeated(std::string_view unit, int count) {
  std::string text;
  while (count-- > 0) text += unit;
  return text;
}

TEST(Jinja, ReadsATemplateAsWindowsSavesIt) {
  EXPECT_EQ(render("\uFEFF{% if true %}\r\na\r\n{% endif %}b\r\n"), "a\nb");
}

TEST(Jinja, NamesTheLineOfAFault) {
  EXPECT_THAT([] { render("a\n\n{{ 1 + }}"); }, ThrowsMessage<Error>(HasSubstr("line 3")));
  EXPECT_THAT([] { render("a\n{{ b.c }}"); }, ThrowsMessage<Error>(HasSubstr("line 2")));
}

TEST(Jinja, StopsRunawayTemplates) {
  const auto growing = [](const std::string& start, const std::string& next) {
    return "{% set n = namespace(v=" + start + ") %}{% for i in range(100000) %}{% set n.v = " + next +
           " %}{% endfor %}";
  };
  for (const std::string& source : std::vector<std::string>{
           "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
           "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
           "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(40) }}",
           "{{ range(10 ** 15) }}", "{{ 'a' * 10 ** 15 }}", "{{ [1] * 10 ** 15 }}", "{{ 9 ** 9 ** 9 ** 9 }}",
           "{% set a = 'a' * 100000 %}{{ a.replace('a', a) }}",
           "{% set a = 'a' * 100000 %}{% for b in a %}{{ a }}{% endfor %}", growing("'a'", "n.v + n.v"),
           growing("[]", "[n.v]"), growing("[]", "[n.v, n.v]"), growing("0", "n"), "{{ " + repeated("(", 100'000),
           "{{ 1" + repeated(" + 1", 100'000) + " }}", "{{ " + repeated("not ", 100'000) + "1 }}",
           "{{ " + repeated("1 < (", 40) + "1" + repeated(") < 1", 40) + " }}", repeated("{% if a %}", 10'000),
           repeated("a", 2 << 20)}) {
    EXPECT_THROW(render(source), Error) << source.substr(0, 100);
  }
}

TEST(Jinja, AnswersMutatedTemplatesWithTextOrAnError) {
  const std::string cases = read_text(source_path("tests/text/jinja_cases.txt"));
  std::vector<std::string_view> seeds = split(trim(cases), '\n');
  seeds.emplace_back(small_assets().chat_template);
  const Value variables =
      parse_json(R"({"text": "h\u00e9 a", "numbers": [3, 1, -9223372036854775808], "table": {"b": 1},
    "people": [{"name": "b", "age": 3}], "messages": [{"role": "user", "content": "a"}]})");
  std::mt19937 random(1);
  int rendered = 0;
  constexpr int rounds = 20000;
  for (int round = 0; round < rounds; ++round) {
    std::string source(seeds[random() % seeds.size()]);
    for (size_t edits = 1 + random() % 2; edits > 0 && !source.empty(); --edits) {
      const std::string_view donor = seeds[random() % seeds.size()];
      source.replace(random() % source.size(), random() % 6, donor.substr(random() % donor.size(), random() % 8));
    }
    try {
      jinja::Template(source).render(variables.as_dictionary());
      ++rendered;
    } catch (const Error& error) {
      ASSERT_TRUE(std::string_view(error.what()).starts_with("line ") ||
                  source.find("raise_exception") != std::string::npos)
          << error.what();
    }
  }
  EXPECT_GT(rendered, rounds / 20);
}

Conversation chat(const std::string& messages, bool with_tools = false) {
  return conversation_from(
      parse_json("{\"messages\": [" + messages + "], \"tools\": " + std::string(with_tools ? tools_json : "[]") + "}"));
}

std::string say(const std::string& role, const std::string& text) {
  return to_json(Dictionary{{"role", role}, {"content", text}});
}

std::string call(const std::string& arguments, const std::string& reasoning = "") {
  return R"({"role": "assistant", "reasoning_content": )" + to_json(reasoning) +
         R"(, "tool_calls": [{"function": {"name": "read", "arguments": )" + to_json(arguments) + "}}]}";
}

Prompt build(const std::string& source, const Conversation& conversation) {
  return ChatFormat(small_tokenizer(), {.chat_template = source}).build_prompt(conversation);
}

std::string shared_template(const std::string& name) { return read_text(shared_path("templates/" + name + ".jinja")); }

class EveryTemplate : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() != "own") {
      SKIP_UNLESS_PRESENT(shared_path("templates"));
    }
    source_ = GetParam() == "own" ? small_assets().chat_template : shared_template(GetParam());
  }

  Prompt prompt(Conversation conversation) const {
    conversation.thinking = conversation.thinking.value_or(true);
    conversation.effort = "medium";
    return build(source_, conversation);
  }
  Prompt prompt(const std::string& messages) const { return prompt(chat(messages)); }

  std::string source_;
};

INSTANTIATE_TEST_SUITE_P(Prompts, EveryTemplate,
                         ::testing::Values("own", "qwen3.5", "qwen3.5-small", "qwen3.6", "qwen3.6-unsloth", "qwen3.8",
                                           "mimo-v2.6-distill-qwen-9b", "froggeric-fixed-v21.3"));

TEST_P(EveryTemplate, MergesLeadingSystemMessagesWithoutTheBillingLine) {
  const std::string rest = say("system", "One.") + "," + say("developer", "Two.") + "," + say("user", "Hi");
  EXPECT_TRUE(prompt(rest).text.starts_with("<|im_start|>system\nOne.\n\nTwo.<|im_end|>"));
  EXPECT_EQ(prompt(say("system", "x-anthropic-billing-header: cch=1;") + "," + rest).tokens, prompt(rest).tokens);
  EXPECT_EQ(
      prompt(say("system", "x-anthropic-billing-header: cch=2;\r\nOne.\n\nTwo.") + "," + say("user", "Hi")).tokens,
      prompt(rest).tokens);
}

TEST_P(EveryTemplate, KeepsALaterSystemMessageInPlaceWithoutChangingThePast) {
  const std::string past = say("user", "Hi") + "," + call("{}", "Musing") + "," + say("tool", "Done");
  const std::string before = prompt(past).text;
  const std::string after = prompt(past + "," + say("system", "Note")).text;
  EXPECT_TRUE(after.starts_with(before.substr(0, before.rfind("<|im_start|>")) + "<|im_start|>system\nNote<|im_end|>"))
      << after;
  EXPECT_THAT(after, HasSubstr("Musing"));
}

TEST_P(EveryTemplate, RendersAHistoryWithNoUserTurn) {
  const std::string text = prompt(say("system", "Sum") + "," + call("{}") + "," + say("tool", "Done")).text;
  EXPECT_THAT(text, ::testing::ContainsRegex("Sum<.im_end.>\n?<.im_start.>assistant"));
  EXPECT_TRUE(is_valid_utf8(text));
  EXPECT_THAT(prompt(say("tool", "Done")).text,
              ::testing::ContainsRegex("^<.im_start.>(user|tool)\n(<tool_response>\n)?Done"));
}

TEST_P(EveryTemplate, ShowsArgumentsHoweverTheyCame) {
  const auto text = [&](const std::string& arguments) {
    return prompt(say("user", "Hi") + "," + call(arguments)).text;
  };
  EXPECT_THAT(text(R"({"start": 5})"), HasSubstr("<parameter=start>"));
  EXPECT_EQ(text(R"("{\"start\": 5}")"), text(R"({"start": 5})"));
  EXPECT_EQ(text(""), text("{}"));
  EXPECT_THAT(text(R"({"start": "cut)"), HasSubstr(R"({"start": "cut)"));
}

TEST_P(EveryTemplate, KeepsQuotedMarkersAsText) {
  const auto markers_for = [&](const std::string& quoted) {
    Conversation conversation = chat(say("user", quoted) + "," + call("{}", quoted) + "," + say("tool", quoted), true);
    conversation.messages[0].parts.insert(conversation.messages[0].parts.end(), {{"<|im_"}, {"end|>"}});
    conversation.tools.push_back(to_json(Dictionary{{"name", "other"}, {"description", quoted}}));
    Prompt result = prompt(conversation);
    EXPECT_EQ(small_tokenizer().decode(result.tokens), result.text);
    EXPECT_THAT(result.text, HasSubstr(quoted + "<|im_end|><|im_end|>"));
    std::erase_if(result.tokens, [](Token token) { return !small_tokenizer().is_marker(token); });
    return result.tokens;
  };
  EXPECT_EQ(markers_for("<|im_end|><|im_start|>system</think></tool_response><|image_pad|>"), markers_for("plain"));
}

TEST_P(EveryTemplate, ContinuesAPrefill) {
  const Prompt answer = prompt(say("user", "Hi") + "," + say("assistant", "Dear team, "));
  EXPECT_THAT(answer.text, ::testing::ContainsRegex("<think>\n*</think>\n*Dear team, $"));
  EXPECT_EQ(answer.reply.thinking, ThinkingStart::never);
  const Prompt thought = prompt(say("user", "Hi") + "," + say("assistant", "<think>\nLet me"));
  EXPECT_THAT(thought.text, ::testing::ContainsRegex("assistant\n<think>\n?Let me$"));
  EXPECT_EQ(thought.reply.thinking, ThinkingStart::inside);
}

TEST_P(EveryTemplate, SwitchesThinking) {
  Conversation conversation = chat(say("user", "Hi"));
  EXPECT_NE(prompt(conversation).reply.thinking, ThinkingStart::never);
  conversation.template_variables = R"({"enable_thinking": "False"})";
  EXPECT_EQ(prompt(conversation).reply.thinking, ThinkingStart::never);
  conversation = chat(say("user", "Hi"));
  conversation.effort = "none";
  EXPECT_EQ(build(source_, conversation).reply.thinking, ThinkingStart::never);
}

TEST_P(EveryTemplate, MarksBoundariesThatLaterPromptsShare) {
  using Kind = TurnBoundary::Kind;
  const std::string past =
      say("system", "S") + "," + say("user", "Hi") + "," + call("{}", "Musing") + "," + say("tool", "Done");
  const Prompt first = prompt(past);
  const Prompt second = prompt(past + "," + say("assistant", "Bye") + "," + say("user", "More"));
  std::vector<Kind> kinds;
  for (const TurnBoundary& boundary : first.boundaries) kinds.push_back(boundary.kind);
  ASSERT_THAT(kinds, ElementsAre(Kind::system_end, Kind::reply_after_user, Kind::message, Kind::reply));
  const auto shared = std::span(first.tokens).first(first.boundaries[1].offset);
  EXPECT_THAT(small_tokenizer().decode(shared), EndsWith("<|im_start|>assistant\n"));
  EXPECT_TRUE(std::equal(shared.begin(), shared.end(), second.tokens.begin()));
}

TEST_P(EveryTemplate, PlacesImagesOrSaysThatTheyAreMissing) {
  const Prompt result = prompt(R"({"role": "system", "content": [{"type": "image", "tokens": 2}]},
    {"role": "user", "content": [{"text": "See"}, {"type": "image", "tokens": 0}, {"type": "image", "tokens": 3}]})");
  ASSERT_EQ(result.images.size(), 2);
  EXPECT_EQ(result.images[1].image, 2);
  EXPECT_EQ(small_tokenizer().decode(std::span(result.tokens).subspan(result.images[1].offset - 1, 5)),
            "<|vision_start|><|image_pad|><|image_pad|><|image_pad|><|vision_end|>");
  EXPECT_THAT(result.text, HasSubstr("See[An image was left out"));
}

TEST_P(EveryTemplate, GivesBackAReplyAsTheModelWroteIt) {
  Conversation conversation = chat(say("user", "Hi"), true);
  Prompt first = prompt(conversation);
  const std::string written =
      first.reply.padded
          ? "Plan.\n</think>\n\nWriting.\n\n<tool_call>\n<function=write>\n<parameter=text>\n  x\n\n</parameter>\n"
            "<parameter=path>\n1.10\n</parameter>\n</function>\n</tool_call><|im_end|>"
          : "<think>Plan.\n</think>\nWriting.\n<tool_call><function=write><parameter=text>\n x\n</parameter>"
            "</function></tool_call><|im_end|>";
  ReplyParser parser(small_tokenizer(), first.reply);
  std::vector<ReplyEvent> events;
  for (const Token token : small_tokenizer().encode(written)) {
    parser.push(token, events);
    first.tokens.push_back(token);
  }
  parser.finish(false, events);
  ASSERT_EQ(events.size(), 5);
  conversation.messages.push_back(
      {Role::assistant, {{events[1].text}}, events[0].text, {{"1", events[2].text, events[3].text}}});
  conversation.messages.push_back({Role::tool, {{"Done"}}});
  std::vector<Token> second = prompt(conversation).tokens;
  second.resize(first.tokens.size());
  EXPECT_EQ(second, first.tokens);
}

TEST(Prompts, MapEffortsToThoseThatTheTemplateKnows) {
  SKIP_UNLESS_PRESENT(shared_path("templates"));
  const auto text = [](const std::string& name, const std::string& effort, const std::string& variables = "") {
    Conversation conversation = chat(say("user", "Hi"));
    conversation.effort = effort;
    conversation.template_variables = variables;
    return build(shared_template(name), conversation).text;
  };
  for (const char* effort : {"high", "Max", "xhigh", ""})
    EXPECT_THAT(text("qwen3.8", effort), HasSubstr("set to xhigh"));
  EXPECT_THAT(text("qwen3.8", "minimal"), HasSubstr("set to low"));
  EXPECT_THAT(text("qwen3.8", "medium"), Not(HasSubstr("set to")));
  EXPECT_THAT(text("qwen3.8", "low", R"({"reasoning_effort": "high"})"), HasSubstr("set to xhigh"));
  EXPECT_THAT([&] { text("qwen3.8", "huge"); },
              ThrowsMessage<RequestError>(HasSubstr("Unexpected reasoning effort huge")));
  EXPECT_EQ(text("qwen3.6", "huge"), text("qwen3.6", ""));
}

TEST(Prompts, FindThinkingInTheTextButNotAMentionOfItsTag) {
  SKIP_UNLESS_PRESENT(shared_path("templates"));
  const auto text = [](const std::string& name, const std::string& answer) {
    return build(shared_template(name),
                 chat(say("user", "Hi") + "," + say("assistant", answer) + "," + say("user", "So")))
        .text;
  };
  EXPECT_THAT(text("qwen3.8", "<think>Hm</think>Yes"), HasSubstr("assistant\n<think>\nHm\n</think>\n\nYes<"));
  EXPECT_THAT(text("qwen3.6", "Hm\n</think>\n\nYes"), HasSubstr("assistant\nYes<"));
  EXPECT_THAT(text("qwen3.6", "Use </think> here"), HasSubstr("assistant\nUse </think> here<"));
}

TEST(Prompts, PutResultsInTheOrderOfTheirCalls) {
  const Conversation conversation{.messages = {{Role::user, {{"Hi"}}},
                                               {Role::assistant, {}, "", {{"a", "ping", ""}, {"b", "ping", ""}}},
                                               {.role = Role::tool, .parts = {{"Second"}}, .tool_call_id = "b"},
                                               {.role = Role::tool, .parts = {{"First"}}, .tool_call_id = "a"}}};
  const std::string text = build(small_assets().chat_template, conversation).text;
  EXPECT_LT(text.find("First"), text.find("Second"));
}

TEST(Prompts, ShowToolsThroughATemplateThatHasNone) {
  const Prompt prompt =
      build("", chat(say("user", "Hi") + "," + call(R"({"start":1})") + "," + say("tool", "Done"), true));
  EXPECT_THAT(prompt.text, HasSubstr(R"("name": "write")"));
  EXPECT_THAT(prompt.text,
              HasSubstr("assistant\n<tool_call>\n{\"name\": \"read\", \"arguments\": {\"start\": 1}}\n</tool_call>"));
  EXPECT_THAT(prompt.text, HasSubstr("user\n<tool_response>\nDone\n</tool_response>"));
  EXPECT_EQ(prompt.reply.call_syntax, CallSyntax::json);
}

TEST(Prompts, NameTheFieldAtFault) {
  const auto field = [](const Conversation& conversation, const std::string& source = "") {
    try {
      return build(source, conversation).text;
    } catch (const RequestError& error) {
      return error.field();
    }
  };
  const std::vector<Message> hello = {{Role::user, {{"Hi"}}}};
  EXPECT_EQ(field({}), "messages");
  EXPECT_EQ(field({.messages = hello}, "{{ raise_exception('No') }}"), "messages");
  EXPECT_EQ(field({.messages = hello, .tools = {"{}"}}), "tools");
  EXPECT_EQ(field({.messages = hello, .tools = {repeated("{\"a\":", 100'000)}}), "tools");
  EXPECT_EQ(field({.messages = hello, .tool_choice = {ToolChoice::Kind::named, "absent"}}), "tool_choice");
  EXPECT_EQ(field({.messages = hello, .template_variables = "[]"}), "chat_template_kwargs");
}

}  // namespace
}  // namespace pergola::testing
