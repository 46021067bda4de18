#include <gmock/gmock.h>

#include <random>

#include "models.h"
#include "text/loop_guard.h"
#include "text/reply_parser.h"
#include "text/utf8.h"

namespace pergola::testing {
namespace {

using Kind = ReplyEvent::Kind;
using Tokens = std::vector<Token>;
using Strings = std::vector<std::string>;

// Events as text: (reasoning) 'content' [name arguments] and then |stop string, with no ] after an unfinished call.
std::string read(const Tokens& tokens, const ReplyFormat& format, const Strings& stops = {}, bool cut_off = false,
                 const Tokenizer& tokenizer = small_tokenizer()) {
  ReplyParser parser(tokenizer, format, stops);
  std::vector<ReplyEvent> events;
  for (const Token token : tokens) {
    if (!parser.push(token, events)) break;
    EXPECT_TRUE(events.empty() || is_valid_utf8(events.back().text));
  }
  parser.finish(cut_off, events);
  std::string text;
  for (const ReplyEvent& event : events) {
    if (event.kind == Kind::reasoning) text += "(" + event.text + ")";
    if (event.kind == Kind::content) text += "'" + event.text + "'";
    if (event.kind == Kind::call_start) text += "[" + event.text + " ";
    if (event.kind == Kind::call_arguments) text += event.text;
    if (event.kind != Kind::call_end) continue;
    text += "]";
    EXPECT_TRUE(parse_json((&event - 1)->text).is_dictionary()) << text;
  }
  EXPECT_EQ(parser.finished_call_count(), std::ranges::count(events, Kind::call_end, &ReplyEvent::kind));
  return text + (parser.matched_stop() ? "|" + *parser.matched_stop() : "");
}

std::string read(const std::string& text, const ReplyFormat& format, const Strings& stops = {}, bool cut_off = false) {
  return read(small_tokenizer().encode(text), format, stops, cut_off);
}

const ReplyFormat& answering() {
  static const ReplyFormat format = reply_format(ThinkingStart::never);
  return format;
}

const ReplyFormat& thinking() {
  static const ReplyFormat format = reply_format(ThinkingStart::inside);
  return format;
}

std::string call(const std::string& name, const std::vector<std::pair<std::string, std::string>>& parameters = {}) {
  std::string text = "<tool_call>\n<function=" + name + ">\n";
  for (const auto& [key, value] : parameters) text += "<parameter=" + key + ">\n" + value + "\n</parameter>\n";
  return text + "</function>\n</tool_call>";
}

TEST(Replies, SeparateThinkingFromTheAnswer) {
  EXPECT_EQ(read("Hm\n\nso\n</think>\n\n  Yes\n<|im_end|>", thinking()), "(Hm\n\nso)'  Yes\n'");
  EXPECT_EQ(read("Cut sho", thinking(), {}, true), "(Cut sho)");
  EXPECT_EQ(read("A </think> <think>", answering()), "'A </think> <think>'");
  const ReplyFormat mimo = reply_format(ThinkingStart::optional, CallSyntax::bare_xml);
  EXPECT_EQ(read("<think>Hm\n</think>\nYes", mimo), "(Hm\n)'\nYes'");
  EXPECT_EQ(read("Yes", mimo), "'Yes'");
  ReplyFormat unparsed = thinking();
  unparsed.separate_reasoning = false;
  EXPECT_EQ(read("Hm\n</think>\n\nYes", unparsed), "'<think>\nHm\n</think>\n\nYes'");
  EXPECT_EQ(read(call("ping"), ReplyFormat()), "'" + call("ping") + "'");
}

TEST(Replies, HoldCharactersUntilTheyAreWhole) {
  Tokens tokens = small_tokenizer().encode("a🚀");
  EXPECT_EQ(read(tokens, {}), "'a🚀'");
  tokens.pop_back();
  EXPECT_EQ(read(tokens, {}, {}, true), "'a\uFFFD'");
  tokens.push_back(tokens[0]);
  EXPECT_EQ(read(tokens, {}), "'a\uFFFDa'");
}

TEST(Replies, StopOnlyInTheAnswer) {
  EXPECT_EQ(read("END\n</think>\n\nEN ENEND more", thinking(), {"END", ""}), "(END)'EN EN'|END");
  EXPECT_EQ(read("almost EN", answering(), {"END"}), "'almost EN'");
  EXPECT_EQ(read("a\n\nb", answering(), {"\n\n"}), "'a'|\n\n");
  EXPECT_EQ(read("a<|im_start|>b", ReplyFormat(), {"<|im_start|>"}), "'a'|<|im_start|>");
  EXPECT_EQ(read(call("write", {{"text", "END"}}), answering(), {"END"}), R"([write {"text": "END"}])");

  ReplyParser parser(small_tokenizer(), {}, {"123"});
  std::vector<ReplyEvent> events;
  for (const Token token : small_tokenizer().encode("012")) parser.push(token, events);
  EXPECT_EQ(parser.held_token_count(), 2);
}

TEST(Calls, TakeTheirTypesFromTheSchema) {
  const std::vector<std::array<std::string, 4>> cases = {
      {"write", "text", "1.10", R"("1.10")"},
      {"write", "text", "null", R"("null")"},
      {"write", "text", R"({"a": 1})", R"("{\"a\": 1}")"},
      {"write", "text", "    x = 1\n", R"("    x = 1\n")"},
      {"write", "text", "", R"("")"},
      {"write", "text", "</parameter> a</function></tool_call> b", R"("</parameter> a</function></tool_call> b")"},
      {"read", "start", " 12 ", "12"},
      {"read", "start", "twelve", R"("twelve")"},
      {"read", "unit", "1", R"("1")"},
      {"mixed", "flag", "True", "true"},
      {"mixed", "ratio", "1.10", "1.10"},
      {"mixed", "items", "[\"a\nb\", {}]", R"(["a\nb", {}])"},
      {"mixed", "items", "[1,", R"("[1,")"},
      {"mixed", "label", "None", "null"},
      {"mixed", "label", "12", R"("12")"},
      {"mixed", "node", R"({"a":1})", R"({"a":1})"},
      {"mixed", "either", "12", "12"},
      {"mixed", "either", "1.10", R"("1.10")"},
      {"mixed", "either", "[1]", "[1]"},
      {"mixed", "either", "[1] a", R"("[1] a")"},
      {"mixed", "anything", "false", "false"},
      {"undeclared", "key", "word", R"("word")"}};
  for (const auto& [tool, key, written, json] : cases) {
    EXPECT_EQ(read(call(tool, {{key, written}}), answering()), "[" + tool + " {\"" + key + "\": " + json + "}]");
  }
  EXPECT_EQ(read(call("mixed", {{"ratio", ""}}), answering()), "[mixed {}]");
  EXPECT_EQ(read(call("read", {{"count", "1"}, {"start", "2"}, {"count", "1"}}), answering()),
            R"([read {"count": 1, "start": 2}])");
}

TEST(Calls, MayWriteAFileThatQuotesACall) {
  const std::string file = "Like so:\n" + call("read", {{"start", "1"}, {"count", "2"}}) + "\nThat is all.";
  EXPECT_EQ(read(call("write", {{"text", file}, {"path", file}}) + "\n" + call("ping"), answering()),
            "[write " + to_json(Dictionary{{"text", file}, {"path", file}}) + "][ping {}]");
}

TEST(Calls, ComeInEverySyntax) {
  EXPECT_EQ(read("So\n\n" + call("ping") + "\n" + call("ping") + "\n", answering()), "'So'[ping {}][ping {}]");
  EXPECT_EQ(read("<tool_call><function=write><parameter=text>\na\n</parameter></function></tool_call>",
                 reply_format(ThinkingStart::never, CallSyntax::bare_xml)),
            R"([write {"text": "\na\n"}])");
  EXPECT_EQ(read("<tool_call>\n{\"name\": \"write\", \"arguments\": {\"text\": \"}\\\"\"}}\n</tool_call>", answering()),
            R"([write {"text": "}\""}])");
  EXPECT_EQ(read(R"(<tool_call>{"arguments": "{\"start\": 1}", "name": "read"}</tool_call>)", answering()),
            R"([read {"start": 1}])");
}

TEST(Calls, SurviveSlipsAndLoseNothing) {
  EXPECT_EQ(read("<tool_call>\n<function=ping>\n</function>", answering()), "[ping {}]");
  EXPECT_EQ(read("<tool_call>\n<function=read>\n<parameter=start>\n1\n</function>\n</tool_call>", answering()),
            R"([read {"start": 1}])");
  EXPECT_EQ(read("<tool_call>\n<function=ping>\nhuh</function></tool_call>", answering()), "[ping {}]'huh'");
  for (const std::string text : {"a\n<tool_call> b", "a <tool_c", "<tool_call>\n{no}", "<tool_call>\n<function=pi"}) {
    EXPECT_EQ(read(text, answering()), "'" + text + "'");
    EXPECT_EQ(read(text, answering(), {}, true), "'" + text + "'");
  }
}

TEST(Calls, StreamAndAreNeverDressedUpWhenCutOff) {
  const std::string start = "<tool_call>\n<function=write>\n<parameter=text>\nline";
  ReplyParser parser(small_tokenizer(), answering());
  std::vector<ReplyEvent> events;
  for (const Token token : small_tokenizer().encode(start)) parser.push(token, events);
  EXPECT_EQ(events.back().text, R"({"text": "line)");
  EXPECT_EQ(read(start, answering(), {}, true), R"([write {"text": "line)");
  EXPECT_EQ(read(start, answering()), R"([write {"text": "line)");
  EXPECT_EQ(read(R"(<tool_call>{"name": "ping", "arguments": {no}}</tool_call>)", answering()), "[ping {no}");
}

TEST(Calls, CountInThinkingOnlyIfTheTurnEndsOnThem) {
  const std::string ping = call("ping");
  EXPECT_EQ(read("Hm\n" + ping + "\n" + ping + "\n", thinking()), "(Hm)[ping {}][ping {}]");
  EXPECT_EQ(read(ping + " or\n" + ping, thinking()), "(" + ping + " or)[ping {}]");
  EXPECT_EQ(read("Hm\n" + ping + "\nno\n</think>\n\nYes", thinking()), "(Hm\n" + ping + "\nno)'Yes'");
  EXPECT_EQ(read(ping + "\n</think>\n\nYes", thinking()), "(" + ping + ")'Yes'");
  EXPECT_EQ(read(ping, thinking(), {}, true), "(" + ping + ")");
  EXPECT_EQ(read(call("undeclared"), thinking()), "(" + call("undeclared") + ")");

  ReplyParser parser(small_tokenizer(), thinking());
  std::vector<ReplyEvent> events;
  const auto push = [&](const std::string& text) {
    for (const Token token : small_tokenizer().encode(text)) parser.push(token, events);
    return parser.may_end();
  };
  EXPECT_FALSE(push("Hm"));
  EXPECT_TRUE(push(ping));
  EXPECT_FALSE(push(" no"));
  EXPECT_EQ(small_tokenizer().decode(parser.closing_tokens("Enough.")), "\nEnough.\n</think>\n\n");
}

TEST(Calls, ObeyTheToolChoice) {
  ReplyFormat format = answering();
  format.tool_choice.parallel = false;
  EXPECT_EQ(read(call("ping") + "\n" + call("ping"), format), "[ping {}]");
  format.tool_choice.kind = ToolChoice::Kind::none;
  EXPECT_EQ(read(call("ping"), format), "'" + call("ping") + "'");
}

// Each round makes a vocabulary of the text's random pieces, which may cut through tags and characters.
TEST(Replies, AreTheSameUnderAnySplit) {
  const Strings fragments = {"<tool_call>",
                             "</tool_call>",
                             "<function=write>",
                             "<function=mixed>",
                             "</function>",
                             "<parameter=text>",
                             "<parameter=either>",
                             "<parameter=items>",
                             "</parameter>",
                             "\n",
                             "\n",
                             " ",
                             "<",
                             "a",
                             "12",
                             "[",
                             "]",
                             "{",
                             "}",
                             "\"",
                             "\\",
                             "é🚀",
                             "\xF0\x9F",
                             "\x80",
                             "END",
                             "EN",
                             R"({"name": "ping", "arguments": {)",
                             call("ping"),
                             "<tool_call>\n<function=mixed>\n",
                             call("write", {{"text", "b\n"}}),
                             call("mixed", {{"label", std::string(70, 'x')}})};
  std::mt19937 random(2);
  for (int round = 0; round < 3000; ++round) {
    std::array<std::string, 2> halves;  // On each side of </think>.
    for (size_t count = random() % 24; count > 0; --count)
      halves[random() % 2] += fragments[random() % fragments.size()];
    ReplyFormat format = round % 3 == 0 ? answering() : thinking();
    if (round % 5 == 0) format.call_syntax = CallSyntax::bare_xml;
    format.think_close = 0;
    const bool closes = round % 3 == 1;
    const bool cut_off = round % 4 == 0;
    const auto read_in_pieces = [&](size_t longest, const Strings& stops) {
      Vocabulary vocabulary{.tokens = {"</think>"}};
      Tokens tokens;
      for (const std::string& half : halves) {
        for (size_t start = 0; start < half.size(); start += vocabulary.tokens.back().size()) {
          tokens.push_back(static_cast<Token>(vocabulary.tokens.size()));
          vocabulary.tokens.push_back(half.substr(start, 1 + random() % longest));
          vocabulary.added.push_back({tokens.back(), vocabulary.tokens.back()});
        }
        if (closes && &half == halves.data()) tokens.push_back(0);
      }
      return read(tokens, format, stops, cut_off, Tokenizer(vocabulary));
    };
    const Strings stops = round % 2 == 0 ? Strings{"END", "a\n"} : Strings();
    const std::string whole = read_in_pieces(100'000, stops);
    ASSERT_EQ(read_in_pieces(1, stops), whole) << halves[0] << "|" << halves[1];
    ASSERT_EQ(read_in_pieces(9, stops), whole) << halves[0] << "|" << halves[1];
  }
}

int tokens_until_loop(bool in_thinking, int limit, Token (*token_at)(int)) {
  LoopGuard guard;
  int count = 0;
  while (count < limit && !guard.push(token_at(count), in_thinking)) ++count;
  return count;
}

TEST(LoopGuard, CatchesRepetitionButNotATable) {
  const auto paragraph = [](int index) { return index < 1000 ? 5000 + index : index % 150; };
  EXPECT_THAT(tokens_until_loop(true, 9000, paragraph), ::testing::AllOf(::testing::Ge(1799), ::testing::Le(1900)));
  EXPECT_LT(tokens_until_loop(true, 9000, [](int index) { return index % 1500; }), 6200);
  EXPECT_EQ(tokens_until_loop(false, 9000, paragraph), 9000);
  EXPECT_LT(tokens_until_loop(false, 20000, paragraph), 20000);
  EXPECT_EQ(tokens_until_loop(true, 50000, [](int index) { return index % 20 == 0 ? index : index % 20; }), 50000);
}

}  // namespace
}  // namespace pergola::testing
