#pragma once

#include <string_view>
#include <vector>

#include "core/error.h"
#include "text/value.h"

// What templates can do with values. Each operation pays the budget for the work it does, before it allocates.
namespace pergola::jinja {

class Budget {
 public:
  explicit Budget(size_t variable_bytes);

  void step(size_t count = 1) {
    if (count > steps_) fail("the template takes too many steps");
    steps_ -= count;
  }
  // For reading this many bytes.
  void read(size_t bytes) {
    if (bytes > bytes_) fail("the template handles too much text");
    bytes_ -= bytes;
  }
  void check_length(size_t bytes) const {
    if (bytes > longest_text_) fail("the template makes a text of more than {} bytes", longest_text_);
  }
  // For making a string of this many bytes.
  void write(size_t bytes) {
    check_length(bytes);
    read(bytes);
  }

 private:
  size_t steps_;
  size_t bytes_;
  size_t longest_text_;
};

struct Arguments {
  Value::List positional;
  Dictionary named;

  // Undefined if it was not given.
  Value get(size_t position, std::string_view name = {}) const {
    if (position < positional.size()) return positional[position];
    const Value* value = named.find(name);
    return value != nullptr ? *value : Value();
  }
};

// Thrown by raise_exception.
class RaisedError : public Error {
 public:
  using Error::Error;
};

// As a string value.
Value stringify(const Value& value, Budget& budget);
// What a loop over the value visits, as a list.
Value items_of(const Value& value, Budget& budget);
Value element(const Value& object, const Value& key, Budget& budget);
Value attribute(const Value& object, std::string_view name);
Value slice(const Value& object, const Value& start, const Value& stop, const Value& step, Budget& budget);
bool less(const Value& left, const Value& right, Budget& budget);
Value apply_operator(std::string_view name, const Value& left, const Value& right, Budget& budget);
bool apply_test(std::string_view name, const Value& subject, const Value& argument, Budget& budget);

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments, Budget& budget);
Value call_method(std::string_view name, const Value& object, const Arguments& arguments, Budget& budget);
Value call_function(std::string_view name, const Arguments& arguments, Budget& budget);

}  // namespace pergola::jinja
