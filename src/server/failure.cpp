#include "server/failure.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "server/generation/request.h"
#include "server/http/http.h"

namespace pergola::server {
namespace {

// The two protocols share these names.
const char* type_of(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return "request_too_large";
    case 503:
      return "overloaded_error";
    default:
      return status < 500 ? "invalid_request_error" : "api_error";
  }
}

}  // namespace

Failure::Failure(const std::exception& error) : message(error.what()) {
  if (const auto* refusal = dynamic_cast<const http::Refusal*>(&error)) status = refusal->status();
  if (dynamic_cast<const Error*>(&error) != nullptr && dynamic_cast<const DeviceError*>(&error) == nullptr)
    status = 400;
  if (const auto* fault = dynamic_cast<const RequestError*>(&error)) field = fault->field();
  if (const auto* full = dynamic_cast<const ContextOverflow*>(&error)) overflow = {full->prompt_tokens, full->context};
}

Json Failure::openai_json() const {
  Json error{{"message", message},
             {"type", overflow ? "exceed_context_size_error" : type_of(status)},
             {"param", field.empty() ? Json() : Json(field)},
             {"code", overflow ? Json("context_length_exceeded") : Json()}};
  if (overflow) error.update({{"n_prompt_tokens", overflow->prompt_tokens}, {"n_ctx", overflow->context}});
  return {{"error", error}};
}

Json Failure::anthropic_json() const {
  // A prompt must leave room for one token of the reply.
  const std::string text = overflow ? fmt::format("prompt is too long: {} tokens > {} maximum", overflow->prompt_tokens,
                                                  overflow->context - 1)
                                    : message;
  return {{"type", "error"}, {"error", {{"type", type_of(status)}, {"message", text}}}};
}

}  // namespace pergola::server
