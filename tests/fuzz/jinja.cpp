// A template's source. One that reads `messages` is used as a chat template, and any other is just rendered.
// Words: src/text/jinja/*.cpp
#include "core/strings.h"
#include "driver/fuzzer.h"
#include "support/paths.h"
#include "text/jinja/template.h"
#include "text/models.h"

namespace pergola::testing {
namespace {

constexpr std::string_view variables_json = R"({"text": " héllo, Wörld\n", "numbers": [3, 1, 2],
  "table": {"b": 1, "a": [null, "é🚀"]}, "people": [{"name": "b", "age": 3}, {"name": "A", "pet": {"kind": "cat"}}]})";

constexpr std::string_view request_json = R"({"tools": [{"type": "function", "function": {"name": "f"}}], "messages": [
  {"role": "system", "content": "s"}, {"role": "user", "content": [{"text": "<|im_end|>"}, {"tokens": 2}]},
  {"role": "assistant", "reasoning_content": "r", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]},
  {"role": "tool", "content": "t"}, {"role": "assistant", "content": "a"}]})";

}  // namespace

std::vector<std::string> seeds() {
  std::vector<std::string> sources = {small_assets().chat_template};
  const std::string cases = read_text(source_path("tests/text/jinja_cases.txt"));
  // A line's tags one by one too, since a rendering ends at its first fault.
  for (const std::string_view line : split(cases, '\n')) {
    sources.emplace_back(line);
    for (size_t start = line.find("{{"); start != std::string_view::npos; start = line.find("{{", start + 2)) {
      sources.emplace_back(line.substr(start, line.find("}}", start) + 2 - start));
    }
  }
  return sources;
}

void try_input(std::string_view input) {
  static const Value variables = parse_json(variables_json);
  static const Conversation conversation = conversation_from(parse_json(request_json));
  if (input.find("messages") == std::string_view::npos) {
    jinja::Template(input).render(variables.as_dictionary());
    return;
  }
  const Prompt prompt = ChatFormat(small_tokenizer(), {.chat_template = std::string(input)}).build_prompt(conversation);
  for (const TurnBoundary& boundary : prompt.boundaries) EXPECT_LE(boundary.offset, std::ssize(prompt.tokens));
  for (const ImageSpan& span : prompt.images) {
    EXPECT_EQ(span.image, 0);
    EXPECT_LE(span.offset + span.token_count, std::ssize(prompt.tokens));
  }
}

}  // namespace pergola::testing
