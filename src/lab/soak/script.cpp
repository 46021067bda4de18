#include "lab/soak/script.h"

#include <fmt/format.h>

#include <array>

#include "lab/soak/picture.h"
#include "lab/texts.h"

namespace pergola::lab {
namespace {

constexpr int system_texts = 4;
// The server remembers hundreds of MiB of pictures and grammars, so ever new ones would look like a leak for hours.
constexpr int pictures = 24;
constexpr int schemas = 24;
constexpr int max_reply_tokens = 48;
constexpr std::array cities{"Paris", "Tokyo", "Toronto", "Lima", "Oslo", "Cairo"};

std::string call_id(size_t index) { return fmt::format("call_{}", index); }

}  // namespace

Script::Script(uint64_t seed, int context) : dice_(seed, 0), context_(context), request_(request_fields({}, 0)) {
  const int system = dice_.between(0, system_texts - 1);
  request_["messages"] = Json::array({message("system", "Be brief. " + filler(system * context / 24, system))});
  if (system % 2 == 1) {
    request_["tools"] =
        Json::array({function_tool("get_weather", "Get the weather in a city", {{"city", {{"type", "string"}}}})});
  }
  set_thinking(request_, dice_.between(0, 2) == 0);
  begin_turn({});
}

bool Script::advance(const Answer& answer) {
  if (answer.prompt_tokens > context_ / 3) return false;
  Json reply = message("assistant", answer.content);
  // Some clients send thinking back, and some drop it.
  if (dice_.between(0, 1) == 0) reply["reasoning_content"] = answer.reasoning;
  for (size_t index = 0; index < answer.calls.size(); ++index) {
    const auto& [name, arguments] = answer.calls[index];
    reply["tool_calls"].push_back({{"id", call_id(index)}, {"function", {{"name", name}, {"arguments", arguments}}}});
  }
  request_["messages"].push_back(reply);
  begin_turn(answer.calls);
  return true;
}

std::string Script::source_file() {
  const int characters = dice_.between(1, context_ / 6);
  return source_filler(characters, dice_.between(0, 1 << 30));
}

Json Script::question() {
  switch (dice_.between(0, 6)) {
    case 0:
      return fmt::format("Count to {}.", dice_.between(3, 40));
    case 1:  // A copy, which drafts by lookup.
      return "Repeat: " + source_filler(1, dice_.between(0, 1 << 30));
    case 2:
      return source_file() + "Write some Python.";
    case 3: {
      Dice painter(dice_.between(1, pictures), 0);
      return {{{"type", "image_url"}, {"image_url", {{"url", random_picture(painter)}}}},
              {{"type", "text"}, {"text", "What color is the square?"}}};
    }
    case 4: {
      const Json properties{{"count", {{"type", "integer"}, {"maximum", dice_.between(1, schemas)}}}};
      request_["response_format"] = {{"type", "json_schema"}, {"json_schema", {{"schema", object_schema(properties)}}}};
      return "How many are there? Answer in JSON.";
    }
    default:
      return fmt::format("What is the weather in {}?", dice_.pick(cities));
  }
}

void Script::begin_turn(const std::vector<ToolCall>& calls) {
  request_["max_tokens"] = dice_.between(1, max_reply_tokens);
  request_["stop"] = dice_.between(0, 4) == 0 ? Json::array({", 7", "return"}) : Json();
  request_["response_format"] = nullptr;
  std::vector<Json> added;
  if (calls.empty()) added.push_back({{"role", "user"}, {"content", question()}});
  for (size_t index = 0; index < calls.size(); ++index) {
    added.push_back(message("tool", index == 0 ? source_file() : "Done."));
    added.back()["tool_call_id"] = call_id(index);
  }
  for (const Json& next : added) request_["messages"].push_back(next);
}

}  // namespace pergola::lab
