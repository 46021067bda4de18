#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace pergola {

class Dictionary;

// JSON with its key order, and the few things more that a template computes with. Copies are cheap. Only a namespace
// can change, and nothing may contain one, so there are no cycles. Asking for what a value does not hold throws Error.
class Value {
 public:
  enum class Kind : uint8_t {
    undefined,
    none,
    boolean,
    integer,
    real,
    big_integer,  // Kept as its digits.
    string,
    list,
    tuple,
    dictionary,
    mutable_namespace,
    loop,   // A list and a position in it.
    macro,  // Its index in the template.
  };
  using List = std::vector<Value>;

  static constexpr int max_depth = 128;

  Value() = default;
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(List items, Kind kind = Kind::list);
  Value(Dictionary entries, Kind kind = Kind::dictionary);

  static Value none() { return {Kind::none, 0}; }
  static Value boolean(bool value) { return {Kind::boolean, value ? 1 : 0}; }
  static Value integer(int64_t value) { return {Kind::integer, value}; }
  static Value real(double value);
  static Value big_integer(std::string digits);
  static Value loop(Value items, int64_t index);
  static Value macro(int64_t index) { return {Kind::macro, index}; }

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_defined() const { return kind_ != Kind::undefined; }
  bool is_string() const { return kind_ == Kind::string; }
  bool is_list() const { return kind_ == Kind::list || kind_ == Kind::tuple; }
  bool is_dictionary() const { return kind_ == Kind::dictionary; }
  bool is_integral() const { return kind_ == Kind::integer || kind_ == Kind::boolean; }
  bool is_number() const { return is_integral() || kind_ == Kind::real; }
  std::string_view kind_name() const;

  bool truthy() const;
  int64_t as_integer() const;  // Also a loop's position and a macro's index.
  double as_real() const;
  const std::string& as_string() const;
  const List& as_list() const;
  const Dictionary& as_dictionary() const;
  void assign(std::string_view key, Value value) const;  // Of a namespace.

  // Undefined unless this is a dictionary or namespace that has the key.
  const Value& operator[](std::string_view key) const;

  // About the bytes that writing the value out would take; shared parts count each time.
  size_t weight() const;

  // As in Python: 1 == 1.0 == true, and key order does not matter.
  bool operator==(const Value& other) const;

 private:
  Value(Kind kind, int64_t number) : kind_(kind), number_(number) {}
  void include(const Value& child);
  [[noreturn]] void refuse(std::string_view wanted) const;

  Kind kind_ = Kind::undefined;
  uint8_t depth_ = 0;
  int64_t number_ = 0;  // For a container, its weight; for a real, its bits.
  std::shared_ptr<void> object_;
};

class Dictionary {
 public:
  using Entry = std::pair<std::string, Value>;

  Dictionary() = default;
  Dictionary(std::initializer_list<Entry> entries);

  void set(std::string_view key, Value value);  // A key that is there already keeps its place.
  const Value* find(std::string_view key) const;

  size_t size() const { return entries_.size(); }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  size_t position(std::string_view key) const;

  std::vector<Entry> entries_;
  std::unordered_map<std::string, size_t> positions_;  // Only once there are many entries.
};

// The options of Python's json.dumps, with the defaults that chat templates get.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

// Undefined if the text is not JSON or nests too deeply.
Value parse_json(std::string_view text);
std::string to_json(const Value& value, const JsonStyle& style = {});
// The inside of a JSON string.
void append_json_escaped(std::string& output, std::string_view text);

// Python's str().
void append_text(std::string& output, const Value& value);
std::string to_text(const Value& value);

}  // namespace pergola
