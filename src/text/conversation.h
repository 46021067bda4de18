#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// What every chat protocol is translated to. Fill it in as the client sent it: ChatFormat mends what templates refuse.
namespace pergola {

enum class Role : uint8_t { system, user, assistant, tool };  // `developer` is `system`.

// Text, or an image. Adjacent texts are joined with nothing between them, as the templates do, except in a system
// message, where a newline keeps separate blocks apart.
struct Part {
  std::string text;
  int image = -1;             // From 0 up, this part is an image, under the caller's own number.
  int image_token_count = 0;  // With 0 (no vision), the model is told that an image was left out.
};

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // JSON text. What is not a JSON object is still shown to the model.
};

struct Message {
  Role role = Role::user;
  std::vector<Part> parts;
  std::string reasoning;  // Assistant only. Thinking left in the text between think tags is found too.
  std::vector<ToolCall> tool_calls;
  std::string tool_call_id;  // Tool only: the call that this answers.
};

struct ToolChoice {
  enum class Kind : uint8_t { automatic, none, required, named } kind = Kind::automatic;
  std::string name;
  bool parallel = true;
};

struct Conversation {
  std::vector<Message> messages;
  // Each is JSON text of the form {"type": "function", "function": {"name", "description", "parameters"}}, with the
  // client's key order.
  std::vector<std::string> tools;
  ToolChoice tool_choice;
  std::optional<bool> thinking;    // Left out, the template decides.
  std::string effort;              // none, minimal, low, medium, high, xhigh or max; empty for the template's own.
  std::string template_variables;  // JSON text of an object, or empty. They outrank `thinking` and `effort`.
  bool add_generation_prompt = true;
  bool continue_final_message = true;  // A last assistant message without calls is the start of the reply.
  std::string response_prefix;         // Text that follows the generation prompt as it is.
};

}  // namespace pergola
