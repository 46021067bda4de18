// Times the text layer on one model's vocabulary and template: text_benchmark MODEL TEXT_FILE [TEMPLATE_FILE].
// Times are this process's CPU time, so that other load on the machine matters little.
#include <fmt/format.h>

#include <algorithm>
#include <ctime>
#include <numeric>

#include "../models.h"
#include "core/error.h"
#include "text/constraint.h"
#include "text/reply_parser.h"
#include "text/utf8.h"

namespace pergola::testing {
namespace {

template <typename Work>
double milliseconds(const Work& work) {
  const std::clock_t start = std::clock();
  work();
  return 1e3 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

std::vector<std::string> sixty_tools() {
  std::vector<std::string> tools;
  const Value samples = parse_json(tools_json);
  for (size_t index = 0; index < 60; ++index) {
    const Value& parameters = samples.as_list()[index % 3]["function"]["parameters"];
    const Dictionary function{{"name", fmt::format("tool{}", index)},
                              {"description", fmt::format("{:d>600}", index)},
                              {"parameters", parameters}};
    tools.push_back(to_json(Dictionary{{"type", "function"}, {"function", function}}));
  }
  return tools;
}

void time_prompts(const ChatFormat& format, const Tokenizer& tokenizer, const std::vector<Token>& tokens) {
  Conversation conversation{.messages = {{Role::user, {{"Begin."}}}}, .tools = sixty_tools()};
  for (size_t start = 0; start + 400 <= std::min<size_t>(tokens.size(), 50'000); start += 400) {
    const auto text = [&](size_t offset, size_t count) {
      return tokenizer.decode(std::span(tokens).subspan(start + offset, count));
    };
    conversation.messages.push_back(
        {Role::assistant, {}, text(0, 50), {{"1", "tool0", to_json(Dictionary{{"text", text(50, 50)}})}}});
    conversation.messages.push_back({Role::tool, {{text(100, 300)}}});
  }
  size_t count = 0;
  const double cold = milliseconds([&] { count = format.build_prompt(conversation).tokens.size(); });
  const double warm = milliseconds([&] {
    for (size_t turn = 0; turn < 10; ++turn) {
      conversation.messages.push_back({Role::user, {{tokenizer.decode(std::span(tokens).subspan(turn, 40))}}});
      format.build_prompt(conversation);
    }
  });
  fmt::print("prompt of {} tokens, {} messages, 60 tools: {:.1f} ms cold, {:.1f} ms with 40 new tokens\n", count,
             conversation.messages.size(), cold, warm / 10);
}

void time_masks(const char* name, const GrammarCompiler& compiler, const OutputShape& shape, const ReplyFormat& format,
                const std::vector<Token>& reply) {
  for (const char* turn : {"first", "again"}) {
    std::shared_ptr<const Grammar> grammar;
    const double compiling = milliseconds([&] { grammar = compiler.compile(shape, format); });
    Constraint constraint(grammar, format);
    std::vector<uint32_t> mask(constraint.mask_words());
    std::vector<double> times;
    for (const Token token : reply) {
      times.push_back(milliseconds([&] {
        constraint.fill_mask(mask);
        if (!constraint.accept(token) || !constraint.failure().empty()) fail("{} refused a token", name);
      }));
    }
    std::ranges::sort(times);
    fmt::print("{}, {}: compile {:.1f} ms; {} masks: median {:.3f} ms, mean {:.3f} ms, worst {:.1f} ms\n", name, turn,
               compiling, times.size(), times[times.size() / 2],
               std::reduce(times.begin(), times.end()) / std::ssize(times), times.back());
  }
}

void time_replies(const ChatFormat& chat, const Tokenizer& tokenizer, const TextAssets& assets,
                  const std::string& text) {
  ReplyFormat format =
      chat.build_prompt({.messages = {{Role::user, {{"Hi"}}}}, .tools = sixty_tools(), .thinking = false}).reply;
  const auto call = [&](const std::string& value) {
    if (format.call_syntax == CallSyntax::json) {
      return tokenizer.encode("<tool_call>\n{\"name\": \"tool0\", \"arguments\": {\"path\": \"a\", \"text\": " +
                              to_json(value) + "}}\n</tool_call>");
    }
    return tokenizer.encode("<tool_call>\n<function=tool0>\n<parameter=path>\na\n</parameter>\n<parameter=text>\n" +
                            value + "\n</parameter>\n</function>\n</tool_call>");
  };
  for (const auto& [name, tokens] : {std::pair("content", tokenizer.encode(text)), std::pair("a call", call(text))}) {
    ReplyParser parser(tokenizer, format, {"\nObservation:", "<|end|>"});
    std::vector<ReplyEvent> events;
    const double time = milliseconds([&] {
      for (const Token token : tokens) events.clear(), parser.push(token, events);
    });
    fmt::print("parsing {}: {:.2f} us a token\n", name, 1e3 * time / std::ssize(tokens));
  }

  const GrammarCompiler compiler(tokenizer, assets.stop_tokens, tokenizer.size());
  fmt::print("indexing the vocabulary for grammars: {:.0f} ms\n", milliseconds([&] { compiler.prepare(); }));
  const std::string value = to_valid_utf8(text.substr(0, 900));
  const auto json = tokenizer.encode(R"({"name": )" + to_json(value) + R"(, "sizes": [12, 345, 6], "done": true})");
  const auto shape = [](std::string_view bound) {
    return OutputShape{OutputShape::Kind::json_schema,
                       fmt::format(R"({{"type": "object", "required": ["name"], "properties": {{
      "name": {{"type": "string"{}}}, "sizes": {{"type": "array", "items": {{"type": "integer"}}}}, "done": {{"type": "boolean"}}}}}})",
                                   bound)};
  };
  time_masks("schema", compiler, shape(""), {}, json);
  time_masks("schema with maxLength", compiler, shape(R"(, "maxLength": 1000)"), {}, json);
  time_masks("any object", compiler, {OutputShape::Kind::json_object}, {}, json);
  format.tool_choice.kind = ToolChoice::Kind::required;
  time_masks("a call forced among 60 tools", compiler, {}, format, call(value));
}

void run(const std::vector<std::string>& arguments) {
  TextAssets assets = open_checkpoint(arguments[1])->read_text_assets();
  if (arguments.size() > 3) assets.chat_template = read_text(arguments[3]);
  std::optional<Tokenizer> tokenizer;
  const double building = milliseconds([&] { tokenizer.emplace(assets.vocabulary); });
  fmt::print("tokenizer of {} tokens: built in {:.0f} ms\n", tokenizer->size(), building);

  const std::string text = read_text(arguments[2]);
  std::vector<Token> tokens;
  const double encoding = milliseconds([&] { tokens = tokenizer->encode(text); });
  fmt::print("{} bytes to {} tokens: {:.1f} ms cold\n", text.size(), tokens.size(), encoding);
  for (const char byte : {' ', 'a'}) {
    fmt::print("a million of '{}': {:.0f} ms\n", byte,
               milliseconds([&] { tokenizer->encode(std::string(1'000'000, byte)); }));
  }
  const ChatFormat format(*tokenizer, assets);
  time_prompts(format, *tokenizer, tokens);
  time_replies(format, *tokenizer, assets, text);
}

}  // namespace
}  // namespace pergola::testing

int main(int argument_count, char** arguments) {
  if (argument_count < 3) {
    fmt::print(stderr, "usage: text_benchmark MODEL TEXT_FILE [TEMPLATE_FILE]\n");
    return 2;
  }
  pergola::testing::run({arguments, arguments + argument_count});
}
