#pragma once

#include "server/http/http.h"
#include "server/server.h"

namespace pergola::server {

enum class Clearance : uint8_t { anyone, user, admin };

// Keeps web pages from using the server through their visitor's browser: directly, which shows in Origin, or by
// pointing their own name at loopback, which shows in Host. Throws a Refusal, or adds the CORS headers.
void check_source(const AccessSettings& access, bool loopback, http::Exchange& exchange);

// Throws a Refusal.
void check_key(const AccessSettings& access, Clearance needed, const http::Request& request);

}  // namespace pergola::server
