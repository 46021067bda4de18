#include "text/value.h"

#include <algorithm>
#include <array>
#include <bit>

#include "core/error.h"

namespace pergola {
namespace {

constexpr size_t node_weight = 16;
constexpr size_t max_weight = size_t{1} << 30;
constexpr size_t most_unindexed_entries = 16;

}  // namespace

Value::Value(std::string text) : kind_(Kind::string), object_(std::make_shared<std::string>(std::move(text))) {}

Value::Value(List items, Kind kind) : kind_(kind) {
  for (const Value& item : items) include(item);
  object_ = std::make_shared<List>(std::move(items));
}

Value::Value(Dictionary entries, Kind kind) : kind_(kind) {
  for (const auto& [key, value] : entries) {
    number_ += std::ssize(key);
    include(value);
  }
  object_ = std::make_shared<Dictionary>(std::move(entries));
}

void Value::include(const Value& child) {
  if (child.is(Kind::mutable_namespace) || child.is(Kind::loop)) fail("a {} cannot be stored", child.kind_name());
  if (child.depth_ >= max_depth) fail("a value nests more than {} deep", max_depth);
  depth_ = std::max<uint8_t>(depth_, child.depth_ + 1);
  number_ += static_cast<int64_t>(child.weight());
  if (weight() > max_weight) fail("a value is larger than {} bytes", max_weight);
}

Value Value::real(double value) { return {Kind::real, std::bit_cast<int64_t>(value)}; }

Value Value::big_integer(std::string digits) {
  Value value(std::move(digits));
  value.kind_ = Kind::big_integer;
  return value;
}

Value Value::loop(Value items, int64_t index) {
  items.kind_ = Kind::loop;
  items.number_ = index;
  return items;
}

std::string_view Value::kind_name() const {
  constexpr std::array<std::string_view, 13> names = {"undefined value", "none",   "boolean", "integer", "number",
                                                      "huge integer",    "string", "list",    "tuple",   "dictionary",
                                                      "namespace",       "loop",   "macro"};
  return names[static_cast<size_t>(kind_)];
}

void Value::refuse(std::string_view wanted) const { fail("expected {}, found {}", wanted, kind_name()); }

bool Value::truthy() const {
  if (is_string()) return !as_string().empty();
  if (is_list()) return !as_list().empty();
  if (is_dictionary()) return as_dictionary().size() != 0;
  if (is_number()) return as_real() != 0;
  return is_defined() && !is(Kind::none);
}

int64_t Value::as_integer() const {
  if (!is_integral() && !is(Kind::loop) && !is(Kind::macro)) refuse("an integer");
  return number_;
}

double Value::as_real() const {
  if (!is_number()) refuse("a number");
  return is(Kind::real) ? std::bit_cast<double>(number_) : static_cast<double>(number_);
}

const std::string& Value::as_string() const {
  if (!is_string() && !is(Kind::big_integer)) refuse("a string");
  return *static_cast<const std::string*>(object_.get());
}

const Value::List& Value::as_list() const {
  if (!is_list() && !is(Kind::loop)) refuse("a list");
  return *static_cast<const List*>(object_.get());
}

const Dictionary& Value::as_dictionary() const {
  if (!is_dictionary() && !is(Kind::mutable_namespace)) refuse("a dictionary");
  return *static_cast<const Dictionary*>(object_.get());
}

void Value::assign(std::string_view key, Value value) const {
  if (!is(Kind::mutable_namespace)) refuse("a namespace");
  Value(Kind::list, 0).include(value);
  static_cast<Dictionary*>(object_.get())->set(key, std::move(value));
}

const Value& Value::operator[](std::string_view key) const {
  static const Value undefined;
  const Value* found = is_dictionary() || is(Kind::mutable_namespace) ? as_dictionary().find(key) : nullptr;
  return found != nullptr ? *found : undefined;
}

size_t Value::weight() const {
  if (is_string() || is(Kind::big_integer)) return node_weight + as_string().size();
  return node_weight + (is_list() || is_dictionary() ? number_ : 0);
}

bool Value::operator==(const Value& other) const {
  if (is_integral() && other.is_integral()) return number_ == other.number_;
  if (is_number() && other.is_number()) return as_real() == other.as_real();
  if (kind_ != other.kind_) return false;
  if (is_string() || is(Kind::big_integer)) return as_string() == other.as_string();
  if (is_list()) return as_list() == other.as_list();
  if (!is_dictionary()) return object_ == other.object_ && number_ == other.number_;
  return as_dictionary().size() == other.as_dictionary().size() &&
         std::ranges::all_of(as_dictionary(), [&](const auto& entry) { return other[entry.first] == entry.second; });
}

Dictionary::Dictionary(std::initializer_list<Entry> entries) {
  entries_.reserve(entries.size());
  for (const auto& [key, value] : entries) set(key, value);
}

size_t Dictionary::position(std::string_view key) const {
  if (positions_.empty()) return std::ranges::find(entries_, key, &Entry::first) - entries_.begin();
  const auto found = positions_.find(std::string(key));
  return found != positions_.end() ? found->second : size();
}

void Dictionary::set(std::string_view key, Value value) {
  if (const size_t index = position(key); index < size()) {
    entries_[index].second = std::move(value);
    return;
  }
  entries_.emplace_back(key, std::move(value));
  if (size() <= most_unindexed_entries) return;
  for (size_t index = positions_.size(); index < size(); ++index) positions_.emplace(entries_[index].first, index);
}

const Value* Dictionary::find(std::string_view key) const {
  const size_t index = position(key);
  return index < size() ? &entries_[index].second : nullptr;
}

}  // namespace pergola
