#include "server/json/field.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/strings.h"

namespace pergola::server {

std::string to_text(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

Field::Field(const Json& value, std::string path)
    : value_(value.is_null() ? nullptr : &value), path_(std::move(path)) {}

const Json& Field::json() const {
  if (value_ == nullptr) expected("");
  return *value_;
}

bool Field::is_text() const { return value_ != nullptr && value_->is_string(); }
bool Field::is_number() const { return value_ != nullptr && value_->is_number(); }
bool Field::is_boolean() const { return value_ != nullptr && value_->is_boolean(); }
bool Field::is_list() const { return value_ != nullptr && value_->is_array(); }
bool Field::is_object() const { return value_ != nullptr && value_->is_object(); }

std::string Field::member_path(std::string_view key) const {
  return path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key);
}

Field Field::operator[](std::string_view key) const {
  Field member;
  member.path_ = member_path(key);
  if (value_ == nullptr) return member;
  if (!is_object()) expected("an object");
  for (const auto& [name, value] : value_->get_ref<const Json::object_t&>()) {
    if (name.size() != key.size() || value.is_null() || lower_case(name) != key) continue;
    member.value_ = &value;
    if (name == key) break;
  }
  return member;
}

Field Field::first_of(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) {
    if (Field member = (*this)[key]) return member;
  }
  return (*this)[*keys.begin()];
}

std::vector<Field> Field::items() const {
  std::vector<Field> items;
  if (value_ == nullptr) return items;
  if (!is_list()) expected("a list");
  for (const Json& item : *value_) items.emplace_back(item, fmt::format("{}[{}]", path_, items.size()));
  return items;
}

std::vector<std::pair<std::string, Field>> Field::members() const {
  std::vector<std::pair<std::string, Field>> members;
  if (value_ == nullptr) return members;
  if (!is_object()) expected("an object");
  for (const auto& [name, value] : value_->get_ref<const Json::object_t&>()) {
    members.emplace_back(name, Field(value, member_path(name)));
  }
  return members;
}

const std::string& Field::text() const {
  if (!is_text()) expected("a string");
  return value_->get_ref<const std::string&>();
}

std::string Field::text_or(std::string_view fallback) const { return *this ? text() : std::string(fallback); }

std::string Field::keyword() const { return *this ? lower_case(trim(text())) : ""; }

bool Field::boolean() const {
  if (is_boolean()) return value_->get<bool>();
  if (is_number() && (*value_ == 0 || *value_ == 1)) return *value_ == 1;
  expected("true or false");
}

double Field::number(double least, double most) const {
  const double value = is_number() ? value_->get<double>() : NAN;
  if (std::isnan(value) || value < least || value > most) expected(fmt::format("a number from {} to {}", least, most));
  return value;
}

int Field::integer(int least, int most) const {
  constexpr int greatest = std::numeric_limits<int>::max();
  const double value = is_number() ? std::min<double>(value_->get<double>(), greatest) : NAN;
  if (value != std::floor(value) || value < least || value > most) {
    expected(most == greatest ? fmt::format("a whole number from {} up", least)
                              : fmt::format("a whole number from {} to {}", least, most));
  }
  return static_cast<int>(value);
}

std::vector<Token> Field::tokens() const {
  if (!is_list()) expected("a list of token ids");
  std::vector<Token> tokens;
  for (const Json& item : *value_) tokens.push_back(Field(item, path_).integer(0));
  return tokens;
}

std::string Field::object_text() const {
  if (!is_object()) expected("an object");
  return to_text(*value_);
}

void Field::expected(std::string_view what) const {
  if (value_ == nullptr) throw RequestError(path_, path_ + " is required");
  const bool brief = value_->is_primitive() && (!is_text() || text().size() <= 40);
  const std::string found = brief       ? to_text(*value_)
                            : is_text() ? "this string"
                            : is_list() ? "this list"
                                        : "this object";
  throw RequestError(path_, fmt::format("{} must be {}, not {}", path_, what, found));
}

void Field::refuse(std::string_view reason) const { throw RequestError(path_, fmt::format("{}: {}", path_, reason)); }

}  // namespace pergola::server
