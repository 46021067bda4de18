#pragma once

#include <exception>
#include <optional>
#include <string>

#include "server/json/field.h"

namespace pergola::server {

// Why a request was not answered, in no protocol's words yet.
struct Failure {
  struct Overflow {
    int prompt_tokens = 0;
    int context = 0;
  };

  // A fault in the request is a 4xx, since clients retry any 5xx.
  explicit Failure(const std::exception& error);

  Json openai_json() const;
  Json anthropic_json() const;

  int status = 500;
  std::string message;
  std::string field;
  std::optional<Overflow> overflow;
};

}  // namespace pergola::server
