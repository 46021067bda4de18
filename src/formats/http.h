#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "core/error.h"

namespace pergola {

// A failure that may pass: no connection, a cut one, a busy server.
class NetworkError : public Error {
 public:
  using Error::Error;
};

struct HttpRequest {
  std::string url;
  std::string token;        // Not passed on when a redirect leaves the host.
  uint64_t first_byte = 0;  // A server may ignore this, and answer 200 in place of 206.
  // Gets the body of a successful answer, piece by piece. This and `on_wait` may throw.
  std::function<void(int status, std::string_view piece)> on_body;
  std::function<void()> on_wait;  // Called at least once a second.
  std::string_view json;          // If not empty, it is posted, and no redirect is followed.
  int silence_seconds = 120;      // The longest that the server may send nothing.
};

struct HttpAnswer {
  int status = 0;
  std::string next_page;  // From the Link header.
  std::string refusal;    // The start of an unsuccessful answer's body.
};

// Throws NetworkError if no whole answer comes. Every status is the caller's to judge.
HttpAnswer http_exchange(const HttpRequest& request);

// Follows redirects. Throws NetworkError where trying again makes sense; other statuses are the caller's to judge.
HttpAnswer http_get(const HttpRequest& request);

// Escapes all but the unreserved characters and those in `kept`.
std::string escape_url(std::string_view text, std::string_view kept = "");

}  // namespace pergola
