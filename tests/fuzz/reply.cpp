// What a model writes, after one byte that chooses the reply's format.
// Words: src/text/call_reader.* src/text/reply_parser.cpp src/text/tool_set.cpp tests/text/models.h
#include <gtest/gtest.h>

#include "driver/fuzzer.h"
#include "text/models.h"
#include "text/reply_parser.h"
#include "text/utf8.h"

namespace pergola::testing {
namespace {

using Kind = ReplyEvent::Kind;

// The server's writers rely on this order.
void check_events(const std::vector<ReplyEvent>& events) {
  bool in_call = false;
  std::string arguments;
  for (const ReplyEvent& event : events) {
    EXPECT_TRUE(is_valid_utf8(event.text)) << event.text;
    if (event.kind == Kind::call_arguments || event.kind == Kind::call_end) EXPECT_TRUE(in_call);
    if (event.kind == Kind::call_end) EXPECT_TRUE(parse_json(arguments).is_dictionary()) << arguments;
    in_call = event.kind == Kind::call_start || event.kind == Kind::call_arguments;
    arguments = event.kind == Kind::call_arguments ? arguments + event.text : "";
  }
}

}  // namespace

std::vector<std::string> seeds() {
  std::vector<std::string> inputs;
  for (const char* reply :
       {"Hm\n</think>\n\nSo\n<tool_call>\n<function=write>\n<parameter=text>\né🚀\"\n</parameter>\n</function>\n</"
        "tool_call>",
        "<tool_call><function=mixed><parameter=items>[1, {\"a\": \"\\n\"}]</parameter><parameter=flag>True</parameter>"
        "<parameter=either>1.5</parameter></function></tool_call> END",
        "<think></think><tool_call>\n{\"name\": \"read\", \"arguments\": {\"start\": 1}}\n</tool_call><|im_end|>",
        R"(<tool_call>{"arguments": "{\"start\": 1}", "name": "read"}</tool_call>)"}) {
    for (char choice = 0; choice < 9; ++choice) inputs.push_back(choice + std::string(reply));
  }
  return inputs;
}

void try_input(std::string_view input) {
  if (input.empty()) return;
  static const ReplyFormat usual = reply_format(ThinkingStart::never);
  const auto choice = static_cast<uint8_t>(input[0]);
  ReplyFormat format = usual;
  format.thinking = static_cast<ThinkingStart>(choice % 3);
  format.call_syntax = static_cast<CallSyntax>(1 + choice / 3 % 3);
  format.padded = format.call_syntax != CallSyntax::bare_xml;
  format.separate_reasoning = (choice & 16) == 0;
  format.tool_choice.parallel = (choice & 32) == 0;
  ReplyParser parser(small_tokenizer(), format, {"END", "é\n"});

  std::vector<Token> tokens = small_tokenizer().encode(input.substr(1));
  // Losing a token breaks the character that it was a part of.
  if ((choice & 64) != 0 && !tokens.empty()) tokens.erase(tokens.begin() + std::ssize(tokens) / 2);
  std::vector<ReplyEvent> events;
  for (const Token token : tokens) {
    if (!parser.push(token, events)) break;
    parser.may_end();
  }
  parser.finish((choice & 128) != 0, events);
  check_events(events);
}

}  // namespace pergola::testing
