#include "text/jinja/builtins.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ctime>
#include <optional>

#include "text/jinja/strings.h"

namespace pergola::jinja {
namespace {

using Kind = Value::Kind;
constexpr size_t npos = std::string_view::npos;

bool is_given(const Value& value) { return value.is_defined() && !value.is(Kind::none); }
int64_t integer_or(const Value& value, int64_t otherwise) { return is_given(value) ? value.as_integer() : otherwise; }

Value join(const Value::List& items, std::string_view separator, Budget& budget) {
  std::string text;
  for (const Value& item : items) {
    budget.step();
    budget.read(item.weight() + separator.size());
    budget.check_length(text.size() + item.weight());
    if (&item != items.data()) text += separator;
    append_text(text, item);
  }
  return text;
}

Value::List split(std::string_view text, const Value& separator, int64_t most_cuts, Budget& budget) {
  Value::List parts;
  if (!is_given(separator)) {
    for (text = strip_left(text); !text.empty(); text = strip_left(text)) {
      size_t end = most_cuts-- == 0 ? text.size() : 0;
      while (end < text.size() && !strip_left(text.substr(end, next_character(text, end) - end)).empty()) {
        end = next_character(text, end);
      }
      budget.step(4);
      parts.emplace_back(text.substr(0, end));
      text.remove_prefix(end);
    }
    return parts;
  }
  const std::string& cut = separator.as_string();
  if (cut.empty()) fail("the separator is empty");
  for (size_t end = find_text(text, cut); end != npos && most_cuts-- != 0; end = find_text(text, cut)) {
    budget.step(4);
    parts.emplace_back(text.substr(0, end));
    text.remove_prefix(end + cut.size());
  }
  parts.emplace_back(text);
  return parts;
}

Value strip_method(std::string_view name, std::string_view text, const Value& characters, Budget& budget) {
  const bool custom = is_given(characters);
  if (custom) budget.read(text.size() * characters.as_string().size());
  if (name != "rstrip") text = custom ? strip_left(text, characters.as_string()) : strip_left(text);
  if (name != "lstrip") text = custom ? strip_right(text, characters.as_string()) : strip_right(text);
  return text;
}

Value title(std::string_view text) {
  std::string result;
  for (size_t start = 0; start < text.size(); start = next_character(text, start)) {
    const std::string_view character = text.substr(start, next_character(text, start) - start);
    const bool starts_word = start == 0 || std::string_view(" \t\n-([{<").find(text[start - 1]) != npos;
    result += starts_word ? to_upper(character) : to_lower(character);
  }
  return result;
}

Value string_method(std::string_view name, std::string_view text, const Arguments& arguments, Budget& budget) {
  const Value first = arguments.get(0, "sep");
  budget.read(text.size() + first.weight());
  if (name == "startswith" || name == "endswith") {
    const Value options = first.is_list() ? first : Value(Value::List{first});
    return Value::boolean(std::ranges::any_of(options.as_list(), [&](const Value& option) {
      return name == "startswith" ? text.starts_with(option.as_string()) : text.ends_with(option.as_string());
    }));
  }
  if (name == "strip" || name == "lstrip" || name == "rstrip") return strip_method(name, text, first, budget);
  if (name == "split") return split(text, first, integer_or(arguments.get(1, "maxsplit"), -1), budget);
  if (name == "lower") return to_lower(text);
  if (name == "upper") return to_upper(text);
  if (name == "title") {
    budget.step(text.size());
    return title(text);
  }
  if (name == "capitalize") {
    const size_t initial = std::min(text.size(), next_character(text, 0));
    return to_upper(text.substr(0, initial)) + to_lower(text.substr(initial));
  }
  if (name == "replace") {
    return join(split(text, first.as_string(), integer_or(arguments.get(2, "count"), -1), budget),
                arguments.get(1).as_string(), budget);
  }
  if (name == "join") return join(items_of(first, budget).as_list(), text, budget);
  if (name == "count") return Value::integer(std::ssize(split(text, first.as_string(), -1, budget)) - 1);
  if (name == "find") {
    const size_t offset = find_text(text, first.as_string());
    return Value::integer(offset == npos ? -1 : static_cast<int64_t>(character_count(text.substr(0, offset))));
  }
  fail("a string has no method '{}'", name);
}

Value dictionary_method(std::string_view name, const Value& object, const Arguments& arguments, Budget& budget) {
  if (name == "keys") return items_of(object, budget);
  if (name == "get") {
    const Value found = element(object, arguments.get(0), budget);
    if (found.is_defined() || arguments.positional.size() > 1) return found.is_defined() ? found : arguments.get(1);
    return Value::none();
  }
  if (name != "items" && name != "values") fail("a dictionary has no method '{}'", name);
  Value::List items;
  for (const auto& [key, value] : object.as_dictionary()) {
    budget.step(4);
    budget.read(key.size());
    items.push_back(name == "items" ? Value({key, value}, Kind::tuple) : value);
  }
  return items;
}

Value json_filter(const Value& subject, const Arguments& arguments, Budget& budget) {
  constexpr size_t widest_spacing = 16;
  JsonStyle style{.ensure_ascii = arguments.get(0, "ensure_ascii").truthy(),
                  .sort_keys = arguments.get(3, "sort_keys").truthy()};
  if (const Value indent = arguments.get(1, "indent"); is_given(indent)) {
    style.indent = indent.is_string() ? indent.as_string().substr(0, widest_spacing)
                                      : std::string(std::clamp<int64_t>(indent.as_integer(), 0, widest_spacing), ' ');
    style.item_separator = ",";
    budget.read(subject.weight() * (style.indent->size() + 1) * 8);
  }
  if (const Value separators = arguments.get(2, "separators"); is_given(separators)) {
    style.item_separator = element(separators, Value::integer(0), budget).as_string().substr(0, widest_spacing);
    style.key_separator = element(separators, Value::integer(1), budget).as_string().substr(0, widest_spacing);
  }
  budget.write(subject.weight());
  return to_json(subject, style);
}

Value indent_filter(const std::string& text, const Arguments& arguments, Budget& budget) {
  const Value width = arguments.get(0, "width");
  const Value indent =
      width.is_string() ? width : apply_operator("*", " ", Value::integer(integer_or(width, 4)), budget);
  budget.read(text.size());
  Value::List lines = split(text, "\n", -1, budget);
  for (Value& line : lines) {
    const bool indents = &line == lines.data() ? arguments.get(1, "first").truthy()
                                               : line.truthy() || arguments.get(2, "blank").truthy();
    if (indents) line = apply_operator("+", indent, line, budget);
  }
  return join(lines, "\n", budget);
}

Value number_filter(bool integer, const Value& subject, const Value& fallback, Budget& budget) {
  budget.read(subject.weight());
  const Value number = subject.is_string() ? parse_json(subject.as_string()) : subject;
  if (!number.is_number() || !(std::abs(number.as_real()) < 9e18)) {
    if (fallback.is_defined()) return fallback;
    return integer ? Value::integer(0) : Value::real(0);
  }
  if (!integer) return Value::real(number.as_real());
  return Value::integer(number.is_integral() ? number.as_integer() : static_cast<int64_t>(number.as_real()));
}

// Follows a dotted path, such as "function.name".
Value follow(Value value, const Value& path, Budget& budget) {
  if (!path.is_string()) return is_given(path) ? element(value, path, budget) : value;
  budget.read(path.weight());
  for (const Value& key : split(path.as_string(), ".", -1, budget)) value = element(value, key, budget);
  return value;
}

Value select_filter(std::string_view name, const Value::List& items, const Arguments& arguments, Budget& budget) {
  const size_t test = name.ends_with("attr") ? 1 : 0;
  Value::List kept;
  for (const Value& item : items) {
    const Value subject = test == 1 ? follow(item, arguments.get(0), budget) : item;
    const bool passes = arguments.get(test).is_defined()
                            ? apply_test(arguments.get(test).as_string(), subject, arguments.get(test + 1), budget)
                            : subject.truthy();
    if (passes == name.starts_with("select")) kept.push_back(item);
  }
  return kept;
}

Value map_filter(Value::List items, const Arguments& arguments, Budget& budget) {
  const Value* path = arguments.named.find("attribute");
  const Value* fallback = arguments.named.find("default");
  const Value filter = arguments.get(0);
  if (path == nullptr && filter.as_string() == "map") fail("map cannot apply map");
  Arguments rest = arguments;
  if (path == nullptr) rest.positional.erase(rest.positional.begin());
  for (Value& item : items) {
    item = path != nullptr ? follow(item, *path, budget) : apply_filter(filter.as_string(), item, rest, budget);
    if (fallback != nullptr && !item.is_defined()) item = *fallback;
  }
  return items;
}

// Jinja orders and tells apart strings without regard to case.
Value comparison_key(const Value& item, const Value& path, Budget& budget) {
  const Value key = follow(item, path, budget);
  return key.is_string() ? string_method("lower", key.as_string(), {}, budget) : key;
}

Value::List sorted(const Value::List& items, const Value& path, bool reverse, Budget& budget) {
  std::vector<std::pair<Value, Value>> keyed;
  for (const Value& item : items) keyed.emplace_back(comparison_key(item, path, budget), item);
  std::ranges::stable_sort(keyed, [&](const auto& left, const auto& right) {
    budget.step();
    return reverse ? less(right.first, left.first, budget) : less(left.first, right.first, budget);
  });
  Value::List result;
  for (auto& entry : keyed) result.push_back(std::move(entry.second));
  return result;
}

std::optional<Value> sequence_filter(std::string_view name, const Value& subject, const Arguments& arguments,
                                     Budget& budget) {
  constexpr std::array<std::string_view, 15> names = {"first",  "last",   "list",       "join",       "reverse",
                                                      "select", "reject", "selectattr", "rejectattr", "map",
                                                      "sort",   "min",    "max",        "unique",     "sum"};
  if (std::ranges::find(names, name) == names.end()) return std::nullopt;
  const Value all = items_of(subject, budget);
  if (name == "first" || name == "last") return element(all, Value::integer(name == "first" ? 0 : -1), budget);
  const Value::List& items = all.as_list();
  budget.step(items.size());
  if (name == "list") return Value(items);
  if (name == "reverse") return slice(subject.is_string() ? subject : all, {}, {}, Value::integer(-1), budget);
  if (name == "map") return map_filter(items, arguments, budget);
  if (name.starts_with("select") || name.starts_with("reject")) return select_filter(name, items, arguments, budget);
  const Value path = arguments.get(name == "sort" ? 2 : 1, "attribute");
  if (name == "sort") return Value(sorted(items, path, arguments.get(0, "reverse").truthy(), budget));
  if (name == "min" || name == "max") {
    return element(sorted(items, path, name == "max", budget), Value::integer(0), budget);
  }
  Value::List kept;
  if (name == "unique") {
    Dictionary seen;
    for (const Value& item : items) {
      const Value key = stringify(Value::List{comparison_key(item, path, budget)}, budget);
      if (seen.find(key.as_string()) == nullptr) kept.push_back(item);
      seen.set(key.as_string(), {});
    }
    return Value(std::move(kept));
  }
  for (const Value& item : items) kept.push_back(follow(item, path, budget));
  if (name == "join") return join(kept, stringify(arguments.get(0, "d"), budget).as_string(), budget);
  Value total = Value::integer(0);
  for (const Value& item : kept) total = apply_operator("+", total, item, budget);
  return total;
}

Value range(const Arguments& arguments, Budget& budget) {
  const auto bound = [&](size_t position, int64_t otherwise) {
    return std::clamp<int64_t>(integer_or(arguments.get(position), otherwise), INT64_MIN / 4, INT64_MAX / 4);
  };
  const bool has_start = arguments.positional.size() > 1;
  const int64_t stop = bound(has_start ? 1 : 0, 0);
  const int64_t step = bound(2, 1);
  if (step == 0) fail("a range's step is zero");
  Value::List items;
  for (int64_t value = has_start ? bound(0, 0) : 0; step > 0 ? value < stop : value > stop; value += step) {
    budget.step(4);
    items.push_back(Value::integer(value));
  }
  return items;
}

}  // namespace

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments, Budget& budget) {
  if (name == "trim" || name == "lower" || name == "upper" || name == "capitalize" || name == "title" ||
      name == "replace") {
    return string_method(name == "trim" ? "strip" : name, stringify(subject, budget).as_string(), arguments, budget);
  }
  if (name == "string" || name == "safe") return stringify(subject, budget);
  if (name == "length" || name == "count") {
    if (subject.is_string()) budget.read(subject.weight());
    if (subject.is_string()) return Value::integer(static_cast<int64_t>(character_count(subject.as_string())));
    return Value::integer(std::ssize(items_of(subject, budget).as_list()));
  }
  if (name == "tojson") return json_filter(subject, arguments, budget);
  if (name == "items") return subject.is_defined() ? dictionary_method(name, subject, {}, budget) : Value::List();
  if (name == "default" || name == "d") {
    if (arguments.get(1, "boolean").truthy() ? subject.truthy() : subject.is_defined()) return subject;
    const Value fallback = arguments.get(0, "default_value");
    return fallback.is_defined() ? fallback : "";
  }
  if (name == "int" || name == "float")
    return number_filter(name == "int", subject, arguments.get(0, "default"), budget);
  if (name == "abs") return apply_operator(subject.as_real() < 0 ? "-" : "+", Value::integer(0), subject, budget);
  if (name == "indent") return indent_filter(subject.as_string(), arguments, budget);
  if (name == "dictsort") {
    return sorted(dictionary_method("items", subject, {}, budget).as_list(), Value::integer(0), false, budget);
  }
  if (auto result = sequence_filter(name, subject, arguments, budget)) return *std::move(result);
  fail("there is no filter named '{}'", name.substr(0, 80));
}

Value call_method(std::string_view name, const Value& object, const Arguments& arguments, Budget& budget) {
  if (object.is_string()) return string_method(name, object.as_string(), arguments, budget);
  if (object.is_dictionary()) return dictionary_method(name, object, arguments, budget);
  fail("this {} has no method '{}'", object.kind_name(), name);
}

Value call_function(std::string_view name, const Arguments& arguments, Budget& budget) {
  if (name == "namespace") return {arguments.named, Kind::mutable_namespace};
  if (name == "dict") return arguments.named;
  if (name == "range") return range(arguments, budget);
  if (name == "raise_exception") throw RaisedError(stringify(arguments.get(0), budget).as_string().substr(0, 2000));
  if (name != "strftime_now") fail("there is no function or macro named '{}'", name);
  budget.step(256);
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::string text(256, '\0');
  text.resize(std::strftime(text.data(), text.size(), arguments.get(0).as_string().substr(0, 256).c_str(), &local));
  return text;
}

}  // namespace pergola::jinja
