// Answers JSON lines about one model's text handling, so that the Python tests can compare it with the reference
// libraries: {"text"} gives token ids, {"template", "variables"} a rendering, {"template", "messages", ...} a prompt.
#include <iostream>

#include "../conversations.h"
#include "core/error.h"
#include "formats/checkpoint.h"
#include "text/chat_format.h"
#include "text/jinja/template.h"
#include "text/tokenizer.h"

namespace pergola {
namespace {

Value ids_of(const std::vector<Token>& tokens) {
  Value::List ids;
  for (const Token token : tokens) ids.push_back(Value::integer(token));
  return ids;
}

Dictionary answer(const Value& request, const Tokenizer& tokenizer, const TextAssets& assets) {
  if (request["text"].is_defined()) return {{"ids", ids_of(tokenizer.encode(request["text"].as_string()))}};
  const std::string source = request["template"].is_defined() ? request["template"].as_string() : assets.chat_template;
  if (!request["messages"].is_defined())
    return {{"text", jinja::Template(source).render(request["variables"].as_dictionary())}};
  const Prompt prompt =
      ChatFormat(tokenizer, {.chat_template = source}).build_prompt(testing::conversation_from(request));
  return {{"text", prompt.text}, {"ids", ids_of(prompt.tokens)}};
}

}  // namespace
}  // namespace pergola

int main(int argument_count, char** arguments) {
  using namespace pergola;
  if (argument_count != 2) {
    std::cerr << "usage: text_probe MODEL\n";
    return 2;
  }
  const TextAssets assets = open_checkpoint(arguments[1])->read_text_assets();
  const Tokenizer tokenizer(assets.vocabulary);
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::cout << to_json(answer(parse_json(line), tokenizer, assets)) << '\n';
    } catch (const Error& error) {
      std::cout << to_json(Dictionary{{"error", error.what()}}) << '\n';
    }
  }
}
