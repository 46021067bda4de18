#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "lab/client.h"
#include "server/generation/loaded_model.h"

namespace pergola::server {
class Server;
}

namespace pergola::lab {

struct TargetSettings {
  std::string url;  // Empty to load the model here. Otherwise the model's location is the name to ask for, if any.
  std::string api_key;
  server::ModelSettings model;
  std::filesystem::path models_folder;  // Of others that requests may name.
  std::string label;                    // Names the run in results. Empty for the model's name and `variant`.
  std::string variant;                  // The options that set it apart from the others of a sweep.
};

std::string run_name(const TargetSettings& settings, const std::string& model_name);

// What is measured: a server elsewhere, or our own on a free loopback port for as long as this lives.
class Target {
 public:
  // With `roofline`, the bandwidth of each of our devices is measured before the model is loaded.
  Target(const TargetSettings& settings, bool roofline);
  ~Target();

  const Client& client() const { return *client_; }
  // The fields of every result: the run's name, and the settings as the server reports them.
  const Json& fields() const { return *fields_; }
  bool is_pergola() const;
  int context() const;  // 0 if the server does not say.

  // These give nothing for a server elsewhere.
  const server::ModelCard* card() const { return card_.get(); }
  // The least time in which the devices can read what one decoding step needs, with `depth` tokens in each stream.
  std::optional<double> step_limit_seconds(int depth, int streams, bool drafts) const;
  // What the driver reports as taken on our GPUs, by any process.
  std::optional<size_t> gpu_bytes_in_use() const;
  // Nothing while no model is loaded, either.
  std::optional<EngineStatus> engine_status() const;

  // Ends the process if one of our devices has failed.
  void check() const;

 private:
  void load(const TargetSettings& settings, bool roofline);
  void read_settings();

  std::unique_ptr<server::Server> server_;
  std::shared_ptr<const server::ModelCard> card_;
  std::vector<double> bandwidths_;  // By stage.
  std::optional<Client> client_;
  std::unique_ptr<Json> fields_;
};

}  // namespace pergola::lab
