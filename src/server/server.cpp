#include "server/server.h"

#include <malloc.h>
#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "core/strings.h"
#include "server/failure.h"
#include "server/routes/routes.h"

namespace pergola::server {
namespace {

// The C library would give the connections' threads up to eight heaps for each core, and each heap keeps what its
// largest request took.
constexpr int heap_count = 4;
constexpr std::chrono::seconds trim_interval{5};

// Clients differ on whether a base address holds /v1, and some end up with it twice.
std::string route_path(std::string_view requested) {
  std::string path;
  for (const std::string_view segment : split(requested, '/')) {
    const std::string name = lower_case(segment);
    if (!name.empty() && !(path.empty() && name == "v1")) path += "/" + name;
  }
  return path.empty() ? "/" : path;
}

bool matches(std::string_view pattern, std::string_view path) {
  return pattern.ends_with('*') ? path.starts_with(pattern.substr(0, pattern.size() - 1)) : pattern == path;
}

}  // namespace

Json Call::read_json() const {
  std::string body = exchange.read_body();
  return body.empty() ? Json::object() : parse_object(std::move(body), "the request's body");
}

void Call::send_json(const Json& body, int status) const { exchange.send(status, "application/json", to_text(body)); }

ModelHost::Patience Call::patience() const {
  return [this] { exchange.wait({}); };
}

ModelHost::Lease Call::acquire(const std::string& name) const {
  return models.acquire(name.empty() ? std::string(exchange.request().parameter("model")) : name, patience());
}

struct Server::State {
  explicit State(ServerSettings given)
      : settings(std::move(given)),
        models(settings.model, settings.models_folder),
        listener(settings.host, settings.port, settings.limits) {
    for (const auto group : {generation_routes, token_routes, model_routes, status_routes}) {
      std::ranges::move(group(), std::back_inserter(routes));
    }
    if (settings.chat_page) std::ranges::move(page_routes(), std::back_inserter(routes));
  }

  const Route& find_route(const std::string& path, http::Exchange& exchange) const {
    const std::string& method = exchange.request().method;
    const Route* other_method = nullptr;
    for (const Route& route : routes) {
      if (!matches(route.path, path)) continue;
      if (route.method == (method == "HEAD" ? "GET" : method)) return route;
      other_method = &route;
    }
    if (other_method == nullptr) throw http::Refusal(404, fmt::format("there is no route {:.200}", path));
    exchange.add_header("Allow", other_method->method);
    throw http::Refusal(405, fmt::format("{:.200} takes {}", path, other_method->method));
  }

  void handle(http::Exchange& exchange) {
    const Call call{exchange, settings, models};
    const std::string path = route_path(exchange.request().path);
    try {
      exchange.add_header("X-Content-Type-Options", "nosniff");
      check_source(settings.access, listener.loopback(), exchange);
      if (exchange.request().method == "OPTIONS") return exchange.send(204, "", "");
      const Route& route = find_route(path, exchange);
      check_key(settings.access, route.clearance, exchange.request());
      route.handle(call);
    } catch (const http::Departure&) {
      throw;
    } catch (const std::exception& error) {
      const Failure failure(error);
      // A message about a field may quote the prompt, so the log gets the field's name alone.
      const bool may_quote = failure.status == 400 && !failure.overflow;
      spdlog::warn("{} {:.200?}: {} {:.300?}", exchange.request().method, path, failure.status,
                   may_quote ? failure.field : failure.message);
      const Json body = path.starts_with("/messages") ? failure.anthropic_json() : failure.openai_json();
      if (exchange.streaming()) return exchange.write(fmt::format("data: {}\n\n", to_text(body)));
      if (failure.status == 503) exchange.add_header("Retry-After", "1");
      call.send_json(body, failure.status);
    }
  }

  const ServerSettings settings;
  std::vector<Route> routes;
  std::chrono::steady_clock::time_point next_trim;
  ModelHost models;
  http::Listener listener;  // Last, so that it stops before what its handlers use is gone.
};

Server::Server(ServerSettings settings) : state_(std::make_unique<State>(std::move(settings))) {
  mallopt(M_ARENA_MAX, heap_count);
  const AccessSettings& access = state_->settings.access;
  if (!state_->listener.loopback() && access.api_keys.empty() && !access.no_auth) {
    fail("--host {} would let other machines in: set --api-key, or say --no-auth", state_->settings.host);
  }
  state_->listener.start([state = state_.get()](http::Exchange& exchange) { state->handle(exchange); });
}

Server::~Server() = default;

std::shared_ptr<const ModelCard> Server::load() {
  return state_->settings.model.location.empty() ? nullptr : state_->models.acquire("", {})->card();
}

std::string Server::url() const {
  const std::string& host = state_->settings.host;
  return fmt::format("http://{}:{}", host.find(':') == std::string::npos ? host : "[" + host + "]",
                     state_->listener.port());
}

std::optional<EngineStatus> Server::status() const { return state_->models.status(); }

void Server::tend() {
  if (const std::string failure = state_->models.device_failure(); !failure.empty()) throw DeviceError(failure);
  if (state_->settings.sleep_after.count() > 0) state_->models.sleep_if_idle(state_->settings.sleep_after);
  if (const auto now = std::chrono::steady_clock::now(); now >= state_->next_trim) {
    malloc_trim(0);
    state_->next_trim = now + trim_interval;
  }
}

void Server::stop(std::chrono::milliseconds grace) { state_->listener.stop(grace); }

}  // namespace pergola::server
