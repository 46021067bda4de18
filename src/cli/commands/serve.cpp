#include <spdlog/spdlog.h>

#include <csignal>
#include <cstdlib>
#include <future>

#include "cli/command.h"
#include "cli/options/model_options.h"
#include "core/strings.h"
#include "server/server.h"

namespace pergola {
namespace {

using std::chrono::milliseconds;

struct ServeSettings {
  server::ServerSettings server;
  milliseconds drain{5000};
};

template <typename Duration>
Setter seconds_into(Duration& target, double least) {
  return [&target, least](const std::string& text) {
    target = std::chrono::ceil<Duration>(std::chrono::duration<double>(parse_number(text, least, 1e6)));
  };
}

// An empty value, as an unset shell variable gives, must not pass for a key.
Setter append_to(std::vector<std::string>& list) {
  return [&list](const std::string& text) {
    if (trim(text).empty()) fail("the value is empty");
    for (const std::string_view item : split(text, ',')) {
      if (!trim(item).empty()) list.emplace_back(trim(item));
    }
  };
}

void declare_access(Options& options, server::AccessSettings& access) {
  options.group("Access");
  options
      .add("--api-key", "KEY", "Require this key; may be repeated. PERGOLA_API_KEY is the default",
           append_to(access.api_keys))
      .list = true;
  options.add("--api-key-file", "FILE", "Keys, one to a line", [&access](const std::string& path) {
    const std::string text = read_text_file(path);
    const size_t count_before = access.api_keys.size();
    for (const std::string_view line : split(text, '\n')) {
      if (!trim(line).empty() && !trim(line).starts_with('#')) access.api_keys.emplace_back(trim(line));
    }
    if (access.api_keys.size() == count_before) fail("{} holds no key", path);
  });
  options.add("--admin-key", "KEY", "Require this key for the load and unload routes",
              [&access](const std::string& key) {
                if (trim(key).empty()) fail("the value is empty");
                access.admin_key = trim(key);
              });
  options.add_switch("--no-auth", "Allow an address beyond loopback without a key", access.no_auth);
  options
      .add("--allow-origin", "ORIGIN", "Let web pages from here call the server; * is all",
           append_to(access.allowed_origins))
      .list = true;
  options
      .add("--allow-host", "NAME", "Accept this Host on a loopback address, as a proxy may send",
           append_to(access.allowed_hosts))
      .list = true;
}

void declare_server(Options& options, ServeSettings& settings) {
  server::ServerSettings& server = settings.server;
  options.add("--alias,-a", "NAME", "The name that clients see", text_into(server.model.name));
  options.add("--models-dir", "FOLDER", "Load the model that a request names from here",
              text_into(server.models_folder));
  options.add("--sleep-idle-seconds", "SECONDS", "Unload the model after so long without a request",
              seconds_into(server.sleep_after, -1));
  options.group("Server");
  options.add("--host", "ADDRESS", "Listen here (127.0.0.1)", text_into(server.host));
  options.add("--port", "N", "Listen on this port (8080); 0 takes a free one", integer_into(server.port, 0, 65535));
  options.add_switch("--no-webui,--no-ui", "Leave out the chat page", server.chat_page, false);
  options.add("--max-connections", "N", "Refuse connections beyond these (400)",
              integer_into(server.limits.connections, 1));
  options.add("--max-queue", "N", "Refuse requests while so many wait (256)", integer_into(server.max_queue, 1));
  options.add("--max-body", "SIZE", "Refuse larger requests (128M)",
              [&limits = server.limits](const std::string& text) {
                limits.body_bytes = parse_bytes(text);
                limits.all_body_bytes = std::max(limits.all_body_bytes, limits.body_bytes);
              });
  options.add("--timeout,-to", "SECONDS", "Drop a client that neither sends nor reads for so long (60)",
              seconds_into(server.limits.stall, 1));
  options.add("--keep-alive", "SECONDS", "The longest silence in a stream (5)", seconds_into(server.keep_alive, 0.001));
  options.add("--drain", "SECONDS", "On SIGTERM, wait so long for running requests (5)",
              seconds_into(settings.drain, 0));
  declare_ignored(options, "--metrics,--slots,--props,--webui", "");
  declare_access(options, server.access);
}

// Blocks SIGINT and SIGTERM in this thread and in those that it starts from now on, so that only `arrive` sees them.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    for (const int signal : {SIGINT, SIGTERM}) sigaddset(&signals_, signal);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }

  bool arrive(milliseconds within) const {
    const timespec timeout{within.count() / 1000, within.count() % 1000 * 1'000'000};
    return sigtimedwait(&signals_, nullptr, &timeout) > 0;
  }

  // From now on, they end the process at once.
  void release() const { pthread_sigmask(SIG_UNBLOCK, &signals_, nullptr); }

 private:
  sigset_t signals_{};
};

void run_until_stopped(server::Server& server, const StopSignals& signals, milliseconds drain) {
  auto loading = std::async(std::launch::async, [&server] { return server.load(); });
  while (loading.wait_for(milliseconds(50)) != std::future_status::ready) {
    if (signals.arrive({})) std::_Exit(0);  // A load cannot be interrupted, and there is nothing to save yet.
  }
  if (const auto card = loading.get()) {
    spdlog::info("{} is ready, with {} tokens of context, at {}", card->name, card->plan.context, server.url());
  }
  while (!signals.arrive(milliseconds(500))) server.tend();
  spdlog::info("shutting down");
  signals.release();
  server.stop(drain);
  server.tend();  // A device may have failed under the last requests.
}

int serve(ServeSettings& settings) {
  server::ServerSettings& given = settings.server;
  const char* key = std::getenv("PERGOLA_API_KEY");
  if (given.access.api_keys.empty() && key != nullptr && *key != '\0') append_to(given.access.api_keys)(key);
  if (!given.model.location.empty() || given.models_folder.empty()) locate_model(given.model);

  std::signal(SIGPIPE, SIG_IGN);  // A closed log must not end the server.
  const StopSignals signals;
  server::Server server(given);
  spdlog::info("listening on {}", server.url());
  try {
    run_until_stopped(server, signals, settings.drain);
  } catch (const DeviceError& error) {
    spdlog::critical("a device failed: {}", error.what());
    server.stop(milliseconds(1000));
    std::_Exit(3);  // Freeing a wedged device's memory may never return.
  }
  return 0;
}

}  // namespace

Action declare_serve(Options& options) {
  const auto settings = std::make_shared<ServeSettings>();
  declare_model_options(options, settings->server.model);
  declare_server(options, *settings);
  declare_engine_options(options, settings->server.model.engine);
  declare_reply_options(options, settings->server.model);
  return [settings] { return serve(*settings); };
}

}  // namespace pergola
