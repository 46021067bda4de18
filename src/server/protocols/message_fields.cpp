#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/strings.h"
#include "server/generation/pictures.h"
#include "server/protocols/request_fields.h"

namespace pergola::server {
namespace {

Picture read_picture(const Field& part) {
  const Field source = part["source"];
  if (source["data"]) return {part.path(), decode_base64(source["data"].text())};
  Field address = source ? source["url"] : part.first_of({"image_url", "image", "url"});
  if (address.is_object()) address = address["url"];
  const std::string_view text = address ? std::string_view(address.text()) : "";
  const size_t comma = text.find(',');
  const bool embedded = lower_case(text.substr(0, 5)) == "data:" && comma != std::string_view::npos;
  return {part.path(), embedded ? decode_base64(text.substr(comma + 1)) : nullptr};
}

}  // namespace

Role read_role(const Field& role) {
  const std::string name = role.keyword();
  if (name == "system" || name == "developer") return Role::system;
  if (name == "user") return Role::user;
  if (name == "assistant") return Role::assistant;
  if (name == "tool" || name == "function") return Role::tool;
  role.expected("system, developer, user, assistant or tool");
}

Part read_part(const Field& part, GenerationRequest& request) {
  if (part.is_text()) return {part.text()};
  const std::string type = part["type"].keyword();
  if (type == "image_url" || type == "input_image" || type == "image" || part["image_url"]) {
    request.pictures.push_back(read_picture(part));
    return {.image = static_cast<int>(request.pictures.size()) - 1};
  }
  const Field text = part.first_of({"text", "refusal"});
  if (text || type.empty() || type.ends_with("text")) return {text.text()};
  if (type == "document" && part["source"]["type"].keyword() == "text") return {part["source"]["data"].text()};
  if (type == "tool_reference") return {fmt::format("[The tool {} is available.]", part["tool_name"].text_or(""))};
  // An agent resends its history, so a refusal would end the conversation for good.
  return {fmt::format("[An attachment of type {:.40} was left out, as this model cannot read it.]", type)};
}

std::vector<Part> read_parts(const Field& content, GenerationRequest& request) {
  if (content.is_text() || content.is_object()) return {read_part(content, request)};
  if (content && !content.is_list()) content.expected("a string or a list of parts");
  std::vector<Part> parts;
  for (const Field& part : content.items()) {
    if (part) parts.push_back(read_part(part, request));
  }
  return parts;
}

std::string read_text(const Field& content, std::string_view separator) {
  GenerationRequest unused;
  std::string text;
  for (const Part& part : read_parts(content, unused)) text.append(text.empty() ? "" : separator).append(part.text);
  return text;
}

std::string read_arguments(const Field& arguments) {
  if (!arguments) return "{}";
  return arguments.is_text() ? arguments.text() : to_text(arguments.json());
}

std::string tool_text(const std::string& name, const Field& description, const Field& parameters) {
  Json function{{"name", name}};
  if (description) function["description"] = description.text();
  if (parameters && !parameters.is_object()) parameters.expected("a JSON Schema object");
  if (parameters) function["parameters"] = parameters.json();
  return to_text({{"type", "function"}, {"function", std::move(function)}});
}

ToolChoice read_tool_choice(const Field& body) {
  ToolChoice choice;
  body["parallel_tool_calls"].read_boolean(choice.parallel);
  const Field field = body["tool_choice"];
  const Field object = field.is_object() ? field : Field();
  if (object["disable_parallel_tool_use"].boolean_or(false)) choice.parallel = false;
  const Field kind_field = object ? object["type"] : field;
  const std::string kind = kind_field.keyword();
  if (kind == "none") {
    choice.kind = ToolChoice::Kind::none;
  } else if (kind == "required" || kind == "any") {
    choice.kind = ToolChoice::Kind::required;
  } else if (object && (kind == "function" || kind == "tool" || kind == "custom" || object["function"])) {
    choice.kind = ToolChoice::Kind::named;
    choice.name = (object["function"] ? object["function"] : object)["name"].text();
  } else if (!kind.empty() && kind != "auto") {
    kind_field.expected("auto, none, required or a named function");
  }
  return choice;
}

}  // namespace pergola::server
