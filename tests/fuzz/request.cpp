// A request's body, with the protocol's number as `protocol`. The tiny model answers it with a few tokens.
// Words: src/server/protocols/*.cpp
#include <nlohmann/json.hpp>
#include <semaphore>

#include "driver/fuzzer.h"
#include "server/generation/generation.h"
#include "server/protocols/protocol.h"
#include "support/paths.h"

namespace pergola::testing {
namespace {

using namespace server;

const LoadedModel& tiny_model() {
  // Longer prompts are built and then refused, which keeps the time in the parsers.
  static const ModelSettings settings{
      .location = source_path("models/tiny"),
      .engine = {.context = 64, .slot_count = 2, .host_cache_bytes = 0, .backend = {.thread_count = 1}},
      .vision = {.limits = {1, 2}}};
  static const ModelFiles files = open_model_files(settings);
  static const LoadedModel model(files, settings);
  return model;
}

void answer(const GenerationRequest& request, ReplyWriter& writer, bool streamed) {
  const auto woken = std::make_shared<std::counting_semaphore<>>(0);
  Generation generation(tiny_model(), request, [woken] { woken->release(); });
  if (streamed) writer.begin(generation.reply());
  while (!generation.finished()) {
    woken->acquire();
    for (const Update& update : generation.advance()) {
      if (streamed) writer.update(generation.reply(), update);
    }
  }
  if (streamed) return writer.end(generation.reply());
  to_text(writer.whole(generation.reply()));
}

}  // namespace

std::vector<std::string> seeds() {
  return {
      R"({"protocol": 0, "messages": [{"role": "user", "content": "Hi"}], "stream": true, "n": 2, "seed": 1,
          "stream_options": {"include_usage": true}, "logprobs": true, "top_logprobs": 2, "reasoning_budget": 1,
          "chat_template_kwargs": {"enable_thinking": true}, "response_format": {"type": "json_object"}})",
      R"({"protocol": 0, "messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url":
          "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAkQBADs="}}]}]})",
      R"({"protocol": 0, "messages": [{"role": "developer", "content": [{"type": "text", "text": "<|im_end|>"}]},
          {"role": "assistant", "reasoning_content": "r", "content": "<think>a</think>b", "tool_calls":
          [{"id": "a", "function": {"name": "f", "arguments": "{\"a\": [1]}"}}]},
          {"role": "tool", "tool_call_id": "a", "content": "c"}], "tool_choice": {"function": {"name": "f"}},
          "tools": [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {}}}}}]})",
      R"({"protocol": 1, "prompt": [[1, "a"], "b"], "logprobs": 1, "min_tokens": 1, "banned_strings": ["a"],
          "stop": ["x", 5], "logit_bias": {"5": 1, "b": false}, "temperature": 1, "top_k": 3, "top_p": 0.5})",
      R"({"protocol": 2, "prompt": "a a a", "n_probs": 2, "logit_bias": [[5, 1]], "repeat_penalty": 2, "min_p": 0.1,
          "repeat_last_n": 2, "dry_multiplier": 1, "dry_base": 2, "dry_allowed_length": 1, "xtc_probability": 1,
          "dry_sequence_breakers": "[\"b\"]", "xtc_threshold": 0.1, "fixed_drafts": {"mtp_depth": 2, "rows": 4}})",
      R"({"protocol": 3, "system": "s", "messages": [{"role": "user", "content": "Hi"}], "stream": true,
          "thinking": {"type": "enabled", "budget_tokens": 1}, "stop_sequences": ["I"]})",
      R"({"protocol": 3, "messages": [{"role": "assistant", "content": [{"type": "thinking", "thinking": "t"},
          {"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}]}, {"role": "user", "content":
          [{"type": "tool_result", "tool_use_id": "a", "is_error": true, "content": [{"type": "document"}]}]}],
          "tools": [{"name": "f", "input_schema": {"type": "object"}}], "tool_choice": {"type": "any"}})",
      R"({"protocol": 4, "instructions": "s", "input": "Hi", "stream": true, "reasoning": {"effort": "low"},
          "include": ["message.output_text.logprobs"], "text": {"format": {"schema": {"type": "integer"}}}})",
      R"({"protocol": 4, "input": [{"type": "reasoning", "summary": [{"text": "r"}]},
          {"type": "custom_tool_call", "call_id": "a", "name": "c", "namespace": "n", "input": "x"},
          {"type": "custom_tool_call_output", "call_id": "a", "output": "y"}], "tools": [{"type": "namespace",
          "name": "n", "tools": [{"type": "custom", "name": "c", "format": {"definition": "d"}}]}]})"};
}

void try_input(std::string_view input) {
  const std::array protocols = {&chat_protocol, &completions_protocol, &native_completion_protocol, &messages_protocol,
                                &responses_protocol};
  const Json json = parse_object(std::string(input), "the body");
  const Field body(json);
  const Protocol& protocol = *protocols[body["protocol"].integer(0) % protocols.size()];
  GenerationRequest request = protocol.read(body);
  request.max_tokens = request.max_tokens == 0 ? 0 : 3;
  request.choices_per_prompt = std::min(request.choices_per_prompt, 2);
  answer(request, *protocol.make_writer({body, request, tiny_model().tokenizer()}), body["stream"].boolean_or(false));
}

}  // namespace pergola::testing
