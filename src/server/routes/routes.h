#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "server/access.h"
#include "server/http/http.h"
#include "server/json/field.h"
#include "server/model_host.h"
#include "server/server.h"

namespace pergola::server {

// What a route works with.
struct Call {
  http::Exchange& exchange;
  const ServerSettings& settings;
  ModelHost& models;

  // An empty body is an empty object.
  Json read_json() const;
  void send_json(const Json& body, int status = 200) const;
  // Gives up when the client does.
  ModelHost::Patience patience() const;
  // The model of that name or, failing that, of the query's `model`.
  ModelHost::Lease acquire(const std::string& name) const;
};

struct Route {
  std::string_view method;
  std::string path;  // Without /v1, which any route may have before it. A final * matches the rest.
  std::function<void(const Call&)> handle;
  Clearance clearance = Clearance::user;
};

std::vector<Route> generation_routes();
std::vector<Route> token_routes();
std::vector<Route> model_routes();
std::vector<Route> status_routes();
std::vector<Route> page_routes();

}  // namespace pergola::server
