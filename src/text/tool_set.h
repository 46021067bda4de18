#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/value.h"

namespace pergola {

// The JSON types that a schema allows. A model writes a parameter's value as bare text, and these decide what it means.
struct ValueTypes {
  bool string = false;
  bool integer = false;
  bool real = false;
  bool boolean = false;
  bool null = false;
  bool array = false;
  bool object = false;

  static constexpr ValueTypes any() { return {true, true, true, true, true, true, true}; }
  bool operator==(const ValueTypes&) const = default;

  // Whether a value that starts like this is a string, however it goes on.
  bool makes_string_of(std::string_view start) const;
  // The value as JSON. Text that is of no allowed type stays a string, for the client to judge.
  std::string to_json(std::string_view text) const;
};

struct Parameter {
  std::string name;
  ValueTypes types = ValueTypes::any();
  bool required = false;
  Value schema;
  Value::List choices;  // If the schema lists every allowed value.
};

struct Tool {
  std::string name;
  Value schema;
  std::vector<Parameter> parameters;
  bool lists_parameters = false;  // The schema has `properties`, if only an empty set.

  const Parameter* find(std::string_view parameter) const;
};

class ToolSet {
 public:
  // Throws RequestError for a definition without a name, or for references that expand past a limit. Of a schema, it
  // uses what it understands.
  explicit ToolSet(const Value::List& definitions);

  const std::vector<Tool>& tools() const { return tools_; }
  const Tool* find(std::string_view name) const;

 private:
  std::vector<Tool> tools_;
};

// Follows JSON text piece by piece, and escapes the control characters that models leave raw in strings.
class JsonScanner {
 public:
  // Copies from `text` until the outermost array or object closes, and returns the number of bytes read.
  size_t copy(std::string_view text, std::string& output);
  bool closed() const { return closed_; }

 private:
  int depth_ = 0;
  bool in_string_ = false;
  bool escaping_ = false;
  bool closed_ = false;
};

}  // namespace pergola
