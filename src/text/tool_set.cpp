#include "text/tool_set.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "core/error.h"
#include "core/strings.h"

namespace pergola {
namespace {

using Kind = Value::Kind;

constexpr size_t longest_scalar = 64;
// A reference costs what it names, so a short list of tools could ask for any amount of work.
constexpr size_t most_expanded_mebibytes = 32;

const Value::List& list_or_nothing(const Value& value) {
  static const Value::List nothing;
  return value.is_list() ? value.as_list() : nothing;
}

void charge(const Value& branch, size_t& expanded_bytes) {
  for (const char* key : {"$ref", "type", "enum", "const", "required"}) expanded_bytes += branch[key].weight();
  if (expanded_bytes <= most_expanded_mebibytes << 20) return;
  throw RequestError("tools", fmt::format("tools hold more than {} MiB of types and listed values, with each $ref "
                                          "written out",
                                          most_expanded_mebibytes));
}

// Visits a schema and those that it names through $ref, anyOf, oneOf and allOf. References may form cycles.
template <typename Visit>
void for_each_branch(const Value& root, const Value& schema, size_t& expanded_bytes, const Visit& visit) {
  constexpr size_t most_branches = 256;
  std::vector<const Value*> branches = {&schema};
  const auto add = [&](const Value& branch) {
    if (branches.size() < most_branches && std::ranges::find(branches, &branch) == branches.end()) {
      branches.push_back(&branch);
    }
  };
  for (size_t visited = 0; visited < branches.size();) {
    const Value& branch = *branches[visited++];
    charge(branch, expanded_bytes);
    bool refers = branch["$ref"].is_string();
    if (refers) {
      const Value* target = &root;
      for (const std::string_view key : split(branch["$ref"].as_string(), '/')) {
        if (key != "#") target = &(*target)[key];
      }
      add(*target);
    }
    for (const char* keyword : {"anyOf", "oneOf", "allOf"}) {
      for (const Value& option : list_or_nothing(branch[keyword]) | std::views::take(most_branches - branches.size()))
        add(option);
      refers = refers || branch[keyword].is_list();
    }
    visit(branch, refers);
  }
}

void allow(ValueTypes& types, std::string_view name) {
  types.string |= name == "string" || name == "str";
  types.integer |= name == "integer" || name == "int" || name == "number" || name == "float";
  types.real |= name == "number" || name == "float";
  types.boolean |= name == "boolean" || name == "bool";
  types.null |= name == "null" || name == "none";
  types.array |= name == "array" || name == "list";
  types.object |= name == "object" || name == "dict" || name == "dictionary";
}

Parameter read_parameter(const Value& root, const std::string& name, const Value& schema, size_t& expanded_bytes) {
  Parameter parameter{.name = name, .types = {}, .schema = schema};
  bool all_listed = true;
  for_each_branch(root, schema, expanded_bytes, [&](const Value& branch, bool refers) {
    const Value::List choices =
        branch["const"].is_defined() ? Value::List{branch["const"]} : list_or_nothing(branch["enum"]);
    for (const Value& choice : choices) allow(parameter.types, choice.kind_name());
    parameter.choices.insert(parameter.choices.end(), choices.begin(), choices.end());
    all_listed = all_listed && (refers || !choices.empty());

    const Value& type = branch["type"];
    for (const Value& option : type.is_list() ? type.as_list() : Value::List{type}) {
      if (option.is_string()) allow(parameter.types, lower_case(option.as_string()));
    }
    parameter.types.null |= branch["nullable"].truthy();
    parameter.types.object |= !type.is_defined() && branch["properties"].is_defined();
    parameter.types.array |= !type.is_defined() && branch["items"].is_defined();
  });
  if (parameter.types == ValueTypes()) parameter.types = ValueTypes::any();
  if (!all_listed) parameter.choices.clear();
  return parameter;
}

Tool read_tool(const Value& function, size_t& expanded_bytes) {
  const Value& schema = function["parameters"];
  Tool tool{.name = function["name"].as_string(), .schema = schema};
  std::unordered_set<std::string_view> required;
  std::unordered_set<std::string_view> seen;
  bool in_union = false;
  for_each_branch(schema, schema, expanded_bytes, [&](const Value& branch, bool /*refers*/) {
    for (const Value& name : list_or_nothing(branch["required"])) {
      if (name.is_string() && !in_union) required.insert(name.as_string());
    }
    in_union = in_union || branch["anyOf"].is_defined() || branch["oneOf"].is_defined();
    if (!branch["properties"].is_dictionary()) return;
    tool.lists_parameters = true;
    for (const auto& [name, property] : branch["properties"].as_dictionary()) {
      if (seen.insert(name).second) tool.parameters.push_back(read_parameter(schema, name, property, expanded_bytes));
    }
  });
  for (Parameter& parameter : tool.parameters) parameter.required = required.contains(parameter.name);
  return tool;
}

}  // namespace

bool ValueTypes::makes_string_of(std::string_view start) const {
  if (!string) return false;
  const std::string_view head = trim(start.substr(0, longest_scalar));
  if ((array && head.starts_with('[')) || (object && head.starts_with('{'))) return false;
  const bool may_be_scalar = integer || boolean || null;
  return start.size() >= longest_scalar || (!may_be_scalar && (!head.empty() || (!array && !object)));
}

std::string ValueTypes::to_json(std::string_view text) const {
  if (!makes_string_of(text)) {
    const std::string_view bare = trim(text);
    const std::string word = bare.size() <= 5 ? lower_case(bare) : "";
    if (boolean && (word == "true" || word == "false")) return word;
    if ((null && word == "null") || (null && bare == "None") || (!string && (bare == "null" || bare == "None"))) {
      return "null";
    }
    std::string json;
    const bool all_read = JsonScanner().copy(bare, json) == bare.size();
    const Value value = all_read ? parse_json(json) : Value();
    const bool fits = (integer && (value.is(Kind::integer) || value.is(Kind::big_integer))) ||
                      (real && value.is(Kind::real)) || (array && value.is_list()) || (object && value.is_dictionary());
    if (fits || (!string && value.is_defined() && !bare.starts_with("\uFEFF"))) return json;
  }
  return pergola::to_json(text);
}

const Parameter* Tool::find(std::string_view parameter) const {
  const auto found = std::ranges::find(parameters, parameter, &Parameter::name);
  return found != parameters.end() ? &*found : nullptr;
}

ToolSet::ToolSet(const Value::List& definitions) {
  size_t expanded_bytes = 0;
  for (const Value& definition : definitions) {
    const Value& function = definition["function"].is_defined() ? definition["function"] : definition;
    if (!function["name"].is_string() || !function["name"].truthy()) {
      throw RequestError("tools", fmt::format("tools[{}] has no name", tools_.size()));
    }
    tools_.push_back(read_tool(function, expanded_bytes));
  }
}

const Tool* ToolSet::find(std::string_view name) const {
  const auto found = std::ranges::find(tools_, name, &Tool::name);
  return found != tools_.end() ? &*found : nullptr;
}

size_t JsonScanner::copy(std::string_view text, std::string& output) {
  size_t offset = 0;
  for (; offset < text.size() && !closed_; ++offset) {
    const char byte = text[offset];
    if (in_string_ && !escaping_ && static_cast<uint8_t>(byte) < 0x20) {
      append_json_escaped(output, text.substr(offset, 1));
      continue;
    }
    output += byte;
    if (std::exchange(escaping_, false)) continue;
    if (byte == '"') in_string_ = !in_string_;
    escaping_ = in_string_ && byte == '\\';
    if (!in_string_ && (byte == '{' || byte == '[')) ++depth_;
    if (!in_string_ && (byte == '}' || byte == ']')) closed_ = --depth_ <= 0;
  }
  return offset;
}

}  // namespace pergola
