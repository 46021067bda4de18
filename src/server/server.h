#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/generation/loaded_model.h"
#include "server/http/http.h"

namespace pergola::server {

struct AccessSettings {
  std::vector<std::string> api_keys;
  std::string admin_key;                     // If set, loading and unloading need it.
  bool no_auth = false;                      // Allows an address beyond loopback without a key.
  std::vector<std::string> allowed_origins;  // "*" allows all, here and below.
  std::vector<std::string> allowed_hosts;
};

struct ServerSettings {
  std::string host = "127.0.0.1";
  int port = 8080;  // 0 takes a free one.
  AccessSettings access;
  http::Limits limits;
  int max_queue = 256;
  std::chrono::milliseconds keep_alive{5000};  // The longest silence in a stream.
  std::chrono::seconds sleep_after{0};         // 0 keeps an idle model loaded.
  bool chat_page = true;

  ModelSettings model;  // Its location may be empty if there is a folder.
  std::filesystem::path models_folder;
};

// The API server. Code in the same process can have one for itself:
//
//   Server server({.port = 0, .model = settings});
//   server.load();
//   ... server.url() ...
class Server {
 public:
  // Starts to listen. Requests that come before the model is loaded wait for it.
  explicit Server(ServerSettings settings);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  // Waits for the first model, and throws what its loading throws. Null if the settings name none.
  std::shared_ptr<const ModelCard> load();
  std::string url() const;
  // Nothing while no model is loaded.
  std::optional<EngineStatus> status() const;

  // Call it about once a second, from one thread. It puts an idle model to sleep, gives freed memory back to the
  // system, and throws DeviceError once a device has failed.
  void tend();
  // Takes no more requests, gives running ones `grace` to finish, and ends the rest with an error that they can retry.
  void stop(std::chrono::milliseconds grace);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pergola::server
