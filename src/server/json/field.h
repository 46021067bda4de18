#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/numeric.h"

namespace pergola::server {

using Json = nlohmann::ordered_json;  // The order of keys changes the rendered prompt.

inline constexpr int max_json_depth = 128;
inline constexpr size_t max_json_values = 4'000'000;

// Parses a JSON object in time linear in its size. `what` names the text in errors. Throws RequestError.
Json parse_object(std::string text, std::string_view what);

// Compact, with U+FFFD for bytes that are not UTF-8.
std::string to_text(const Json& value);

// A place in a request, which may be absent; null counts as absent. Reading it as what it is not throws a RequestError
// that names it. The JSON must outlive it.
class Field {
 public:
  Field() = default;
  explicit Field(const Json& value, std::string path = {});

  explicit operator bool() const { return value_ != nullptr; }
  const std::string& path() const { return path_; }
  const Json& json() const;

  bool is_text() const;
  bool is_number() const;
  bool is_boolean() const;
  bool is_list() const;
  bool is_object() const;

  // Keys match in any letter case. Members of an absent field are absent.
  Field operator[](std::string_view key) const;
  // The first of these members that is present.
  Field first_of(std::initializer_list<std::string_view> keys) const;
  // Both are empty for an absent field.
  std::vector<Field> items() const;
  std::vector<std::pair<std::string, Field>> members() const;

  const std::string& text() const;
  std::string text_or(std::string_view fallback) const;
  // In lower case; empty if absent.
  std::string keyword() const;
  bool boolean() const;
  bool boolean_or(bool fallback) const { return *this ? boolean() : fallback; }
  double number(double least, double most) const;
  // What is above an int, as some clients' "no limit" is, becomes the greatest int.
  int integer(int least, int most = std::numeric_limits<int>::max()) const;
  std::vector<Token> tokens() const;
  std::string object_text() const;

  // These leave the target alone if the field is absent.
  template <typename Target>
  void read_number(Target& target, double least, double most) const {
    if (*this) target = static_cast<float>(number(least, most));
  }
  template <typename Target>
  void read_integer(Target& target, int least, int most = std::numeric_limits<int>::max()) const {
    if (*this) target = integer(least, most);
  }
  template <typename Target>
  void read_boolean(Target& target) const {
    if (*this) target = boolean();
  }

  // "PATH must be WHAT, not ...", or "PATH is required".
  [[noreturn]] void expected(std::string_view what) const;
  // "PATH: REASON".
  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  std::string member_path(std::string_view key) const;

  const Json* value_ = nullptr;
  std::string path_;
};

}  // namespace pergola::server
