#include "lab/eval/smoke.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/strings.h"
#include "lab/texts.h"

namespace pergola::lab {
namespace {

// 256 pixels square, and white with a red square in the middle.
constexpr std::string_view picture =
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAQAAAAEAAQMAAABmvDolAAAABlBMVEX////cHh7/"
    "Hx2WAAAALklEQVR42u3KoQ0AAAgDsP3/NHgUIchWNwEAOKpBEARBEARBEARBEAThOwAALDXVrfhqJYYpsQAAAABJRU5ErkJggg==";

Json chat(const Json& content, int max_tokens) {
  Json body = request_fields({}, max_tokens);
  body["messages"] = Json::array({{{"role", "user"}, {"content", content}}});
  set_thinking(body, false);
  return body;
}

// Each of these throws if it fails, and gives what is worth noting.
Json passed(std::string note = "") { return {{"outcome", "passed"}, {"note", std::move(note)}}; }
Json skipped(std::string_view note) { return {{"outcome", "skipped"}, {"note", note}}; }

Json models(const Client& client) {
  const Json reply = client.call("/v1/models", nullptr);
  const std::vector<Field> listed = Field(reply)["data"].items();
  if (listed.empty()) fail("no model is listed");
  return passed(listed.front()["id"].text());
}

Json properties(const Client& client) {
  const Json reply = client.try_call("/props", nullptr);
  if (reply.is_null()) return skipped("the server has no /props");
  return passed(fmt::format("{} tokens of context", Field(reply)["default_generation_settings"]["n_ctx"].integer(1)));
}

Json stream(const Client& client) {
  Json body = chat("Hello", 8);
  const Answer streamed = client.generate(body);
  body["model"] = client.model();
  const Json reply = client.call("/v1/chat/completions", body);
  const std::vector<Field> choices = Field(reply)["choices"].items();
  if (choices.empty()) fail("the whole reply has no choice");
  if (streamed.content.empty() && streamed.reasoning.empty()) fail("the stream has no text");
  if (streamed.prompt_tokens == 0) fail("the stream has no usage");
  // A near tie may go the other way once the prompt is cached, so a difference is no failure.
  const bool same = trim(choices.front()["message"]["content"].text_or("")) == trim(streamed.content);
  return passed(same ? "" : "its text differs from the whole reply's");
}

Json tool_call(const Client& client) {
  Json body = chat("What is the weather in Paris?", 128);
  body["tools"] =
      Json::array({function_tool("get_weather", "Get the weather in a city", {{"city", {{"type", "string"}}}})});
  body["tool_choice"] = "required";
  const Answer answer = client.generate(body);
  if (answer.calls.empty()) fail("a call was required, and none came");
  const ToolCall& call = answer.calls.front();
  if (call.name != "get_weather") fail("it called {:.60?}, which is no tool", call.name);
  const Json arguments = server::parse_object(call.arguments, "the call's arguments");
  return passed(fmt::format("city = {:.60?}", Field(arguments)["city"].text()));
}

Json red_square(const Client& client) {
  const Json reply = client.try_call("/props", nullptr);
  if (!Field(reply)["modalities"]["vision"].boolean_or(false))
    return skipped("the server does not say that it takes pictures");
  const Json parts{{{"type", "image_url"}, {"image_url", {{"url", picture}}}},
                   {{"type", "text"}, {"text", "What color is the square?"}}};
  const std::string answer = client.generate(chat(parts, 64)).content;
  if (lower_case(answer).find("red") == std::string::npos) fail("the square is red, and the reply was {:.80?}", answer);
  return passed();
}

Json two_at_once(const Client& client) {
  const std::vector<Answer> answers = client.generate_at_once({chat("Count to 30.", 32), chat("Count to 40.", 32)});
  if (answers[0].arrivals.empty() || answers[1].arrivals.empty()) fail("a reply was empty");
  const bool together = std::max(answers[0].first_token, answers[1].first_token) <
                        std::min(answers[0].arrivals.back().time, answers[1].arrivals.back().time);
  return passed(together ? "decoded together" : "decoded in turn");
}

}  // namespace

bool run_smoke_test(const Target& target, Results& results) {
  const std::pair<const char*, Json (*)(const Client&)> checks[] = {
      {"models", models},       {"props", properties},   {"stream", stream},
      {"tool call", tool_call}, {"picture", red_square}, {"two at once", two_at_once}};
  bool whole = true;
  for (const auto& [name, check] : checks) {
    Json row{{"test", fmt::format("smoke: {}", name)}};
    whole &= results.attempt(row, [&] { row.update(check(target.client())); });
    target.check();
  }
  return whole;
}

}  // namespace pergola::lab
