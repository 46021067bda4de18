#pragma once

#include <fmt/base.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace pergola {

// Something that the user can mend: a file, an option, a model that does not fit. The message names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A fault in one request. `field` is the offending field, where one can be named.
class RequestError : public Error {
 public:
  RequestError(std::string field, const std::string& message) : Error(message), field_(std::move(field)) {}
  const std::string& field() const { return field_; }

 private:
  std::string field_;
};

// A device failed or missed a deadline. Its state can no longer be trusted.
class DeviceError : public Error {
 public:
  using Error::Error;
};

[[noreturn]] void throw_error(fmt::string_view format, fmt::format_args arguments);

template <typename... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw_error(format, fmt::make_format_args(arguments...));
}

}  // namespace pergola
