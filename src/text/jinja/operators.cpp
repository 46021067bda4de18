#include <algorithm>
#include <cmath>

#include "text/jinja/builtins.h"
#include "text/jinja/strings.h"

namespace pergola::jinja {
namespace {

using Kind = Value::Kind;

bool is_absent(const Value& value) { return !value.is_defined() || value.is(Kind::none); }

bool equal(const Value& left, const Value& right, Budget& budget) {
  budget.read(std::min(left.weight(), right.weight()));
  return left == right;
}

bool contains(const Value& container, const Value& wanted, Budget& budget) {
  if (container.is_string()) {
    budget.read(container.weight() + wanted.weight());
    return find_text(container.as_string(), wanted.as_string()) != std::string::npos;
  }
  if (container.is_dictionary()) return element(container, wanted, budget).is_defined();
  return container.is_defined() &&
         std::ranges::any_of(container.as_list(), [&](const Value& item) { return equal(item, wanted, budget); });
}

Value concatenate(const std::string& left, const std::string& right, Budget& budget) {
  budget.write(left.size() + right.size());
  return left + right;
}

Value repeat(const Value& sequence, int64_t count, Budget& budget) {
  const size_t times = std::clamp<int64_t>(count, 0, INT32_MAX);
  budget.step(times);
  if (sequence.is_string()) {
    budget.write(sequence.as_string().size() * times);
    std::string text;
    for (size_t round = 0; round < times; ++round) text += sequence.as_string();
    return text;
  }
  if (!sequence.is_list()) fail("cannot repeat this {}", sequence.kind_name());
  const Value::List& source = sequence.as_list();
  budget.step(source.size() * times);
  Value::List items;
  for (size_t round = 0; round < times; ++round) items.insert(items.end(), source.begin(), source.end());
  return {std::move(items), sequence.kind()};
}

Value real_arithmetic(std::string_view name, double left, double right) {
  if (name == "+") return Value::real(left + right);
  if (name == "-") return Value::real(left - right);
  if (name == "*") return Value::real(left * right);
  if (name == "**") return Value::real(std::pow(left, right));
  if (right == 0) fail("division by zero");
  if (name == "/") return Value::real(left / right);
  const double quotient = std::floor(left / right);
  return Value::real(name == "//" ? quotient : left - quotient * right);
}

Value integer_arithmetic(std::string_view name, int64_t left, int64_t right) {
  int64_t result = 1;
  bool overflows = false;
  if (name == "+") {
    overflows = __builtin_add_overflow(left, right, &result);
  } else if (name == "-") {
    overflows = __builtin_sub_overflow(left, right, &result);
  } else if (name == "*") {
    overflows = __builtin_mul_overflow(left, right, &result);
  } else if (name == "**") {
    overflows = right > 64;
    for (int64_t round = 0; round < right && !overflows; ++round) {
      overflows = __builtin_mul_overflow(result, left, &result);
    }
  } else if (right == 0) {
    fail("division by zero");
  } else if (left == INT64_MIN) {
    overflows = true;
  } else {
    // Python rounds quotients down.
    const int64_t borrow = left % right != 0 && (left < 0) != (right < 0) ? 1 : 0;
    result = name == "//" ? left / right - borrow : left % right + borrow * right;
  }
  if (overflows) fail("an integer overflows");
  return Value::integer(result);
}

Value loop_attribute(const Value& loop, std::string_view name) {
  const Value::List& items = loop.as_list();
  const int64_t index = loop.as_integer();
  const int64_t remaining = std::ssize(items) - index - 1;
  if (name == "index0") return Value::integer(index);
  if (name == "index") return Value::integer(index + 1);
  if (name == "first") return Value::boolean(index == 0);
  if (name == "last") return Value::boolean(remaining == 0);
  if (name == "length") return Value::integer(std::ssize(items));
  if (name == "revindex0") return Value::integer(remaining);
  if (name == "revindex") return Value::integer(remaining + 1);
  if (name == "previtem" && index > 0) return items[index - 1];
  if (name == "nextitem" && remaining > 0) return items[index + 1];
  return {};
}

}  // namespace

Budget::Budget(size_t variable_bytes)
    : steps_(std::min<size_t>(2'000'000 + 16 * variable_bytes, 100'000'000)),
      bytes_((size_t{256} << 20) + 64 * variable_bytes),
      longest_text_((size_t{16} << 20) + 8 * variable_bytes) {}

Value stringify(const Value& value, Budget& budget) {
  if (value.is_string()) return value;
  budget.write(value.weight());
  return to_text(value);
}

Value items_of(const Value& value, Budget& budget) {
  if (value.is_list()) return value;
  Value::List items;
  if (value.is_dictionary()) {
    for (const auto& entry : value.as_dictionary()) {
      budget.step();
      budget.read(entry.first.size());
      items.emplace_back(entry.first);
    }
  } else if (value.is_string()) {
    const std::string_view text = value.as_string();
    budget.step(4 * text.size());
    for (size_t start = 0; start < text.size(); start = next_character(text, start)) {
      items.emplace_back(text.substr(start, next_character(text, start) - start));
    }
  } else if (value.is_defined()) {
    fail("cannot loop over this {}", value.kind_name());
  }
  return items;
}

Value attribute(const Value& object, std::string_view name) {
  if (!object.is_defined()) fail("an undefined value has no '{}'", name.substr(0, 80));
  return object.is(Kind::loop) ? loop_attribute(object, name) : object[name];
}

Value element(const Value& object, const Value& key, Budget& budget) {
  if (key.is_string()) {
    budget.read(key.weight());
    return attribute(object, key.as_string());
  }
  if (!object.is_defined()) fail("an undefined value has no elements");
  if (!key.is_integral()) return {};
  const int64_t index = key.as_integer();
  if (object.is_string() && index < INT64_MAX) {
    const Value character = slice(object, key, index == -1 ? Value() : Value::integer(index + 1), {}, budget);
    return character.truthy() ? character : Value();
  }
  if (!object.is_list()) return {};
  const int64_t size = std::ssize(object.as_list());
  return index >= -size && index < size ? object.as_list()[index < 0 ? index + size : index] : Value();
}

Value slice(const Value& object, const Value& start, const Value& stop, const Value& step, Budget& budget) {
  const int64_t stride = is_absent(step) ? 1 : std::clamp<int64_t>(step.as_integer(), INT32_MIN, INT32_MAX);
  if (stride == 0) fail("a slice's step is zero");
  if (object.is_string()) budget.read(object.weight());
  const auto size =
      static_cast<int64_t>(object.is_string() ? character_count(object.as_string()) : object.as_list().size());
  const int64_t lowest = stride > 0 ? 0 : -1;
  const auto bound = [&](const Value& value, bool low_by_default) {
    if (is_absent(value)) return low_by_default ? lowest : lowest + size;
    return std::clamp(value.as_integer() + (value.as_integer() < 0 ? size : 0), lowest, lowest + size);
  };
  const int64_t first = bound(start, stride > 0);
  const int64_t last = bound(stop, stride < 0);

  std::string text;
  if (object.is_string() && stride == 1) {
    const std::string& whole = object.as_string();
    size_t begin = 0;
    for (int64_t index = 0; index < first; ++index) begin = next_character(whole, begin);
    size_t end = begin;
    for (int64_t index = first; index < last; ++index) end = next_character(whole, end);
    return whole.substr(begin, end - begin);
  }
  const Value source = items_of(object, budget);
  Value::List items;
  for (int64_t index = first; stride > 0 ? index < last : index > last; index += stride) {
    budget.step();
    items.push_back(source.as_list()[index]);
    if (object.is_string()) text += items.back().as_string();
  }
  return object.is_string() ? Value(std::move(text)) : Value(std::move(items), object.kind());
}

bool less(const Value& left, const Value& right, Budget& budget) {
  budget.read(std::min(left.weight(), right.weight()));
  if (left.is_string()) return left.as_string() < right.as_string();
  if (left.is_integral() && right.is_integral()) return left.as_integer() < right.as_integer();
  return left.as_real() < right.as_real();
}

Value apply_operator(std::string_view name, const Value& left, const Value& right, Budget& budget) {
  if (name == "==") return Value::boolean(equal(left, right, budget));
  if (name == "+" && left.is_string()) return concatenate(left.as_string(), right.as_string(), budget);
  if (name == "in") return Value::boolean(contains(right, left, budget));
  if (name == "~")
    return concatenate(stringify(left, budget).as_string(), stringify(right, budget).as_string(), budget);
  if (name == "!=") return Value::boolean(!equal(left, right, budget));
  if (name == "<") return Value::boolean(less(left, right, budget));
  if (name == ">") return Value::boolean(less(right, left, budget));
  if (name == "<=") return Value::boolean(!less(right, left, budget));
  if (name == ">=") return Value::boolean(!less(left, right, budget));
  if (name == "+" && left.is_list()) {
    budget.step(left.as_list().size() + right.as_list().size());
    Value::List items = left.as_list();
    items.insert(items.end(), right.as_list().begin(), right.as_list().end());
    return {std::move(items), left.kind()};
  }
  if (name == "*" && !left.is_number()) return repeat(left, right.as_integer(), budget);
  if (name == "*" && !right.is_number()) return repeat(right, left.as_integer(), budget);
  if (left.is_integral() && right.is_integral() && name != "/" && (name != "**" || right.as_integer() >= 0)) {
    return integer_arithmetic(name, left.as_integer(), right.as_integer());
  }
  return real_arithmetic(name, left.as_real(), right.as_real());
}

bool apply_test(std::string_view name, const Value& subject, const Value& argument, Budget& budget) {
  if (name == "string") return subject.is_string();
  if (name == "defined") return subject.is_defined();
  if (name == "undefined") return !subject.is_defined();
  if (name == "none") return subject.is(Kind::none);
  if (name == "mapping") return subject.is_dictionary();
  if (name == "iterable" || name == "sequence") {
    return subject.is_string() || subject.is_list() || subject.is_dictionary() || !subject.is_defined();
  }
  if (name == "true" || name == "false") return subject.is(Kind::boolean) && subject.truthy() == (name == "true");
  if (name == "boolean") return subject.is(Kind::boolean);
  if (name == "integer") return subject.is(Kind::integer) || subject.is(Kind::big_integer);
  if (name == "float") return subject.is(Kind::real);
  if (name == "number") return subject.is_number() || subject.is(Kind::big_integer);
  if (name == "callable") return subject.is(Kind::macro);
  if (name == "odd" || name == "even") return (subject.as_integer() % 2 != 0) == (name == "odd");
  if (name == "divisibleby") return !apply_operator("%", subject, argument, budget).truthy();
  if (name == "sameas") return subject.kind() == argument.kind() && equal(subject, argument, budget);
  static const std::vector<std::pair<std::string_view, std::string_view>> comparisons = {
      {"eq", "=="}, {"equalto", "=="}, {"ne", "!="}, {"lt", "<"},
      {"le", "<="}, {"gt", ">"},       {"ge", ">="}, {"in", "in"}};
  for (const auto& [word, symbol] : comparisons) {
    if (name == word || name == symbol) return apply_operator(symbol, subject, argument, budget).truthy();
  }
  fail("there is no test named '{}'", name.substr(0, 80));
}

}  // namespace pergola::jinja
