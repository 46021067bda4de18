#include "text/grammar_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <unordered_set>

#include "core/strings.h"
#include "text/call_reader.h"
#include "text/time_allowance.h"
#include "text/tokenizer.h"
#include "text/tool_set.h"

namespace pergola {
namespace {

constexpr std::string_view value_rules = R"(
text ::= TagDispatch(excludes=("</parameter>"))
gap ::= (" " | "\n" [ \t]*)?
string ::= "\"" characters
characters ::= ("\"" | [^"\\\0-\x1f] characters | "\\" (["\\/bfnrt] | "u" hex hex hex hex) characters)
hex ::= [0-9a-fA-F]
integer ::= "-"? ("0" | [1-9] [0-9]{0,18})
real ::= integer ("." [0-9]{1,20})? ([eE] [-+]? [0-9] [0-9]?)?
boolean ::= "true" | "false"
null ::= "null"
bare_boolean ::= boolean | "True" | "False"
bare_null ::= null | "None"
value ::= string | real | boolean | null | array | object
array ::= "[" gap (value ("," gap value)* gap)? "]"
object ::= "{" gap (string ":" gap value ("," gap string ":" gap value)* gap)? "}"
any_parameters ::= ("<parameter=" [a-zA-Z0-9_.\-]+ ">" text "</parameter>" "\n"?)*
)";

// Past these sizes a grammar would take long to build, so it tracks and lists less.
constexpr size_t most_choices = 256;
constexpr int most_nested_schemas = 16;
constexpr size_t most_alternatives = 4096;

// Past these a schema is loosened. XGrammar recurses through patterns and references, so they also bound its stack.
constexpr size_t most_schema_parts = 2000;
constexpr size_t most_properties = 256;
constexpr size_t longest_enum = 2000;
constexpr size_t longest_pattern = 1000;
constexpr double largest_bound = 1024;

// JSON's escapes are all valid in XGrammar's EBNF.
std::string quoted(std::string_view text) { return to_json(text); }

// Puts `prefix` before each rule's name, so that one grammar can be part of another.
std::string with_prefixed_rules(std::string_view grammar, const std::string& prefix) {
  std::unordered_set<std::string_view> rules;
  for (const std::string_view line : split(grammar, '\n')) rules.insert(line.substr(0, line.find_first_of(" [")));
  const auto is_in_name = [](char byte) {
    return std::isalnum(static_cast<uint8_t>(byte)) != 0 || byte == '_' || byte == '-' || byte == '.';
  };
  std::string result;
  while (!grammar.empty()) {
    TimeAllowance::check();
    size_t length = std::max<size_t>(1, std::ranges::find_if_not(grammar, is_in_name) - grammar.begin());
    if (grammar[0] == '"' || grammar[0] == '[') {
      const char closer = grammar[0] == '"' ? '"' : ']';
      while (length < grammar.size() && grammar[length] != closer) length += grammar[length] == '\\' ? 2 : 1;
      length = std::min(length + 1, grammar.size());
    }
    if (rules.contains(grammar.substr(0, length))) result += prefix;
    result += grammar.substr(0, length);
    grammar.remove_prefix(length);
  }
  return result;
}

class CallGrammar {
 public:
  CallGrammar(CallSyntax syntax, const SchemaConverter& convert)
      : convert_(convert), json_(syntax == CallSyntax::json), newline_(syntax == CallSyntax::bare_xml ? "" : "\n") {}

  // The expression for the tool's name and arguments, with at most about `budget` alternatives in its rules.
  std::string call(const Tool& tool, size_t budget) {
    std::string arguments = json_ ? "object" : "any_parameters";
    if (tool.lists_parameters && tool.parameters.size() <= budget) {
      arguments = parameters(tool, budget);
      if (json_) arguments = fmt::format(R"("{{" {} "}}")", arguments);
    }
    if (json_)
      return fmt::format(R"({} {} "}}")", quoted("{\"name\": " + quoted(tool.name) + ", \"arguments\": "), arguments);
    return fmt::format(R"({} {} "</function>")", quoted("<function=" + tool.name + ">" + newline_), arguments);
  }

  const std::string& newline() const { return newline_; }
  const std::string& rules() const { return rules_; }

 private:
  // The rule for an array or object that follows its schema, or nothing.
  std::string nested(const Tool& tool, const Parameter& parameter) {
    if (parameter.types.string || !parameter.schema.is_dictionary() || nested_count_ == most_nested_schemas) return {};
    Dictionary schema = parameter.schema.as_dictionary();
    for (const char* key : {"$defs", "definitions"}) {
      if (tool.schema[key].is_defined()) schema.set(key, tool.schema[key]);
    }
    const std::string prefix = fmt::format("nested{}_", nested_count_++);
    // Cut out of the tool's schema, a reference to its root would mean something else.
    const std::string text = to_json(schema);
    const bool refers_to_root =
        text.find("\"#\"") != std::string::npos || text.find("\"#/properties") != std::string::npos;
    const std::string grammar = refers_to_root ? "" : convert_(schema);
    if (grammar.empty()) return {};
    rules_ += with_prefixed_rules(grammar, prefix) + "\n";
    return prefix + "root";
  }

  std::string value(const Tool& tool, const Parameter& parameter) {
    std::vector<std::string> options;
    if (parameter.choices.size() <= most_choices) {
      for (const Value& choice : parameter.choices) {
        options.push_back(quoted(choice.is_string() && !json_ ? choice.as_string() : to_json(choice)));
      }
    }
    const ValueTypes& types = parameter.types;
    if (options.empty()) {
      if (types.string) options.emplace_back("string");
      if (types.integer) options.emplace_back(types.real ? "real" : "integer");
      if (types.boolean) options.emplace_back(json_ ? "boolean" : "bare_boolean");
      if (types.null) options.emplace_back(json_ ? "null" : "bare_null");
      const std::string rule = types.array || types.object ? nested(tool, parameter) : "";
      if (!rule.empty()) options.push_back(rule);
      if (rule.empty() && types.array) options.emplace_back("array");
      if (rule.empty() && types.object) options.emplace_back("object");
    }
    const std::string alternatives = fmt::format("({})", fmt::join(options, " | "));
    if (json_) return alternatives;
    return options[0] == "string" ? "bare_text"
                                  : fmt::format(R"({} {} "</parameter>")", alternatives, quoted(newline_));
  }

  // A rule for each set of the tracked parameters that has been written, so that in any order none comes twice and the
  // required ones all come. Required parameters are tracked first; the untracked may come at any time.
  std::string parameters(const Tool& tool, size_t budget) {
    std::vector<Parameter> ordered = tool.parameters;
    std::ranges::stable_partition(ordered, &Parameter::required);
    size_t tracked = 0;
    while (tracked < std::min<size_t>(ordered.size(), 6) && ordered.size() << (tracked + 1) <= budget) ++tracked;

    const std::string prefix = fmt::format("tool{}_", tool_count_++);
    size_t required = 0;
    for (size_t index = 0; index < ordered.size(); ++index) {
      const Parameter& parameter = ordered[index];
      if (parameter.required && index < tracked) required |= size_t{1} << index;
      const std::string key = json_ ? quoted(parameter.name) + ": " : "<parameter=" + parameter.name + ">" + newline_;
      const std::string expression = value(tool, parameter);
      rules_ += fmt::format("{}parameter{} ::= {} {} {}\n", prefix, index, quoted(key), expression,
                            quoted(json_ ? "" : newline_));
    }
    const auto add_state = [&](const std::string& name, size_t written, std::string_view separator) {
      std::vector<std::string> options;
      if ((written & required) == required) options.emplace_back(R"("")");
      for (size_t index = 0; index < ordered.size(); ++index) {
        const size_t bit = index < tracked ? size_t{1} << index : 0;
        if ((written & bit) != 0) continue;
        options.push_back(
            fmt::format("{0} {1}parameter{2} {1}after{3}", quoted(separator), prefix, index, written | bit));
      }
      rules_ += fmt::format("{}{} ::= {}\n", prefix, name, fmt::join(options, " | "));
    };
    add_state("start", 0, "");
    for (size_t written = 0; written < size_t{1} << tracked; ++written) {
      add_state(fmt::format("after{}", written), written, json_ ? ", " : "");
    }
    return prefix + "start";
  }

  const SchemaConverter& convert_;
  bool json_;
  std::string newline_;
  std::string rules_ = std::string(value_rules) + "bare_text ::= text \"</parameter>\"\n";
  int tool_count_ = 0;
  int nested_count_ = 0;
};

bool is_among(std::string_view key, std::initializer_list<std::string_view> keys) {
  return std::ranges::find(keys, key) != keys.end();
}

bool is_enforced(std::string_view key, const Value& value, Loosening loosening) {
  if (key == "enum") return !value.is_list() || value.as_list().size() <= longest_enum;
  if (loosening == Loosening::all_details) return is_among(key, {"type", "required", "const", "$ref"});
  if (key == "pattern") return value.weight() <= longest_pattern;
  if (is_among(key, {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"})) {
    return value.is_number() && value.as_real() <= largest_bound;
  }
  return is_among(key, {"type", "required", "const", "$ref", "format", "minimum", "maximum", "exclusiveMinimum",
                        "exclusiveMaximum", "multipleOf"});
}

Value loosen(const Value& schema, Loosening loosening, size_t& parts) {
  TimeAllowance::check();
  if (parts > most_schema_parts) return Dictionary();
  if (schema.is_list()) {
    Value::List items;
    for (const Value& item : schema.as_list()) items.push_back(loosen(item, loosening, parts));
    return items;
  }
  if (!schema.is_dictionary()) return schema;
  ++parts;
  if (schema["properties"].is_dictionary() && schema["properties"].as_dictionary().size() > most_properties) {
    return Dictionary{{"type", "object"}};
  }
  Dictionary kept;
  for (const auto& [key, value] : schema.as_dictionary()) {
    const bool is_patterns = key == "patternProperties";
    if ((is_patterns || is_among(key, {"properties", "$defs", "definitions", "schemas"})) && value.is_dictionary()) {
      Dictionary members;
      for (const auto& [name, member] : value.as_dictionary()) {
        const bool is_dropped = is_patterns && !is_enforced("pattern", name, loosening);
        members.set(is_dropped ? ".*" : name, loosen(member, loosening, parts));
      }
      kept.set(key, std::move(members));
    } else if (is_among(key, {"items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf",
                              "allOf", "components"})) {
      kept.set(key, loosen(value, loosening, parts));
    } else if (is_enforced(key, value, loosening)) {
      kept.set(key, value);
    }
  }
  return kept;
}

}  // namespace

std::string call_grammar(const ReplyFormat& format, const Tokenizer& tokenizer, const SchemaConverter& convert) {
  const ToolChoice& choice = format.tool_choice;
  const bool named = choice.kind == ToolChoice::Kind::named;
  const std::vector<Tool>& tools = format.tools->tools();
  CallGrammar grammar(format.call_syntax, convert);
  std::vector<std::string> calls;
  for (const Tool& tool : tools) {
    if (!named || tool.name == choice.name)
      calls.push_back(grammar.call(tool, most_alternatives / (named ? 1 : tools.size())));
  }
  const auto tag = [&](std::string_view text) {
    const std::optional<Token> token = tokenizer.marker(text);
    return token ? fmt::format("Token({})", *token) : quoted(text);
  };
  const std::string newline = quoted(grammar.newline());
  return fmt::format("root ::= call {}\ncall ::= {} {} ({}) {} {}\n{}",
                     choice.parallel && !named ? fmt::format("({0} {0}? call)*", newline) : "", tag(call_open_tag),
                     newline, fmt::join(calls, " | "), newline, tag(call_close_tag), grammar.rules());
}

std::string with_escapes_in_bounded_strings(const std::string& grammar) {
  // Each counted character is a state with a mask of its own, so long strings use XGrammar's character budget instead.
  constexpr long longest_counted_maximum = 32;
  constexpr long longest_counted_minimum = 128;
  constexpr std::string_view character = R"(([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}))";
  constexpr std::string_view opening = R"("\"" )";
  constexpr std::string_view counted = "_characters{";

  std::string result;
  std::string added;
  size_t copied = 0;
  // Such a string is printed as "\"" NAME_characters{LEAST, MOST} "\"", where -1 is no most.
  for (size_t found = grammar.find(counted); found != std::string::npos; found = grammar.find(counted, found + 1)) {
    const size_t start = grammar.rfind(' ', found) + 1;
    if (start < copied || !std::string_view(grammar).substr(0, start).ends_with(opening)) continue;
    char* end = nullptr;
    const long least = std::strtol(grammar.c_str() + found + counted.size(), &end, 10);
    if (*end != ',') continue;
    const long most = std::strtol(end + 1, &end, 10);
    if (!std::string_view(end).starts_with(R"(} "\"")")) continue;

    const bool is_short = most >= 0 && most <= longest_counted_maximum;
    const std::string pattern = fmt::format("{}{{{},{}}}", character, std::min(least, longest_counted_minimum),
                                            is_short ? std::to_string(most) : "");
    added += fmt::format("\nbounded{}{} ::= Regex({})", found,
                         most > longest_counted_maximum ? fmt::format("[max_chars={}]", most) : "", quoted(pattern));
    result.append(grammar, copied, start - copied) += fmt::format("bounded{}", found);
    copied = end + 1 - grammar.c_str();
  }
  return result.append(grammar, copied) + added;
}

Value loosened(const Value& schema, Loosening loosening) {
  if (loosening == Loosening::outer_type) {
    return schema["type"].is_string() ? Dictionary{{"type", schema["type"]}} : Dictionary();
  }
  size_t parts = 0;
  const Value result = loosen(schema, loosening, parts);
  return parts <= most_schema_parts ? result : Value();
}

}  // namespace pergola
