#include "server/access.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/strings.h"

namespace pergola::server {
namespace {

bool listed(const std::vector<std::string>& allowed, std::string_view name) {
  return std::ranges::any_of(allowed, [&](std::string_view entry) {
    if (entry.ends_with('/')) entry.remove_suffix(1);
    return entry == "*" || lower_case(entry) == name;
  });
}

// Takes as long for a near miss as for a wild one.
bool same_secret(std::string_view offered, std::string_view key) {
  size_t difference = offered.size() ^ key.size();
  for (size_t i = 0; i < offered.size(); ++i) difference |= static_cast<uint8_t>(offered[i] ^ key[i % key.size()]);
  return difference == 0;
}

bool offers(const http::Request& request, const std::string& key) {
  constexpr std::string_view scheme = "bearer ";
  std::string_view bearer = request.header("authorization");
  bearer = lower_case(bearer).starts_with(scheme) ? trim(bearer.substr(scheme.size())) : "";
  const std::array offered{bearer, request.header("x-api-key"), request.header("x-admin-key")};
  return !key.empty() && std::ranges::any_of(offered, [&](std::string_view one) { return same_secret(one, key); });
}

}  // namespace

void check_source(const AccessSettings& access, bool loopback, http::Exchange& exchange) {
  const http::Request& request = exchange.request();
  const std::string host = lower_case(request.header("host"));
  const std::string host_name = host.substr(0, host.rfind(':'));
  if (loopback && !host.empty() && !http::is_loopback_authority(host) && !listed(access.allowed_hosts, host) &&
      !listed(access.allowed_hosts, host_name)) {
    throw http::Refusal(403, fmt::format("the Host {} is not this machine; if it is your proxy's, start the server "
                                         "with --allow-host",
                                         host));
  }

  const std::string origin = lower_case(request.header("origin"));
  if (origin.empty()) return;
  const bool web = origin.starts_with("http://") || origin.starts_with("https://");
  const std::string authority = web ? origin.substr(origin.find("//") + 2) : "";
  if (!(web && (authority == host || http::is_loopback_authority(authority))) &&
      !listed(access.allowed_origins, origin)) {
    throw http::Refusal(403, fmt::format("pages from {} may not use this server; if they should, start it with "
                                         "--allow-origin",
                                         origin));
  }
  exchange.add_header("Access-Control-Allow-Origin", request.header("origin"));
  exchange.add_header("Vary", "Origin");
  if (request.method != "OPTIONS") return;
  exchange.add_header("Access-Control-Allow-Methods", "GET, POST");
  exchange.add_header("Access-Control-Allow-Headers", request.header("access-control-request-headers"));
  exchange.add_header("Access-Control-Allow-Private-Network", "true");
  exchange.add_header("Access-Control-Max-Age", "600");
}

void check_key(const AccessSettings& access, Clearance needed, const http::Request& request) {
  if (needed == Clearance::anyone || offers(request, access.admin_key)) return;
  if (needed == Clearance::admin && !access.admin_key.empty()) throw http::Refusal(401, "this needs the admin key");
  if (access.api_keys.empty()) return;
  if (std::ranges::any_of(access.api_keys, [&](const std::string& key) { return offers(request, key); })) return;
  throw http::Refusal(401,
                      "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`");
}

}  // namespace pergola::server
