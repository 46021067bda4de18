#include "lab/target.h"

#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <map>
#include <nlohmann/json.hpp>
#include <tuple>

#include "backend/bandwidth.h"
#include "formats/synthetic.h"
#include "server/server.h"

namespace pergola::lab {
namespace {

double bandwidth_of(const DeviceProfile& device, BackendOptions options) {
  static std::map<std::tuple<DeviceKind, int, int>, double> measured;
  options.kind = device.kind;
  options.index = device.index;
  double& bandwidth = measured[{options.kind, options.index, options.thread_count}];
  if (bandwidth == 0) bandwidth = measure_bandwidth(options);
  return bandwidth;
}

std::string cache_type(int bits) { return bits == 16 ? "f16" : fmt::format("q{}", bits); }

// llama-bench's names, where it has one.
Json engine_fields(const server::ModelCard& card, const BackendOptions& backend) {
  size_t weight_bytes = 0;
  int gpu_layers = 0;
  for (const StagePlan& stage : card.plan.stages) {
    weight_bytes += stage.weight_bytes;
    gpu_layers += stage.device.kind == DeviceKind::cuda ? stage.layer_count : 0;
  }
  return {{"model_size", weight_bytes},
          {"n_gpu_layers", std::min(gpu_layers, static_cast<int>(card.config.layers.size()))},
          {"type_k", cache_type(card.plan.kv_format.key_bits)},
          {"type_v", cache_type(card.plan.kv_format.value_bits)},
          {"eight_bit_prefill", gpu_layers > 0 && backend.eight_bit_prefill},
          {"dependent_launch", gpu_layers > 0 && backend.dependent_launch}};
}

Json plan_fields(const Field& plan) {
  std::vector<std::string> devices;
  std::vector<int> layers;
  double bytes = 0;
  for (const Field& stage : plan["stages"].items()) {
    devices.push_back(stage["device"].text());
    layers.push_back(stage["layers"].integer(0));
    bytes += stage["bytes"].number(0, 1e18);
  }
  const bool mtp = plan["mtp"].boolean();
  const bool lookup = plan["lookup"].boolean();
  return {{"model_type", plan["weights"].text()},
          {"devices", fmt::to_string(fmt::join(devices, " + "))},
          {"layer_split", fmt::to_string(fmt::join(layers, "/"))},
          {"kv", plan["kv"].text()},
          {"spec", mtp ? (lookup ? "mtp+lookup" : "mtp") : (lookup ? "lookup" : "off")},
          {"n_ubatch", plan["prefill_rows"].integer(0)},
          {"memory_bytes", static_cast<size_t>(bytes)}};
}

}  // namespace

std::string run_name(const TargetSettings& settings, const std::string& model_name) {
  return (settings.label.empty() ? model_name : settings.label) + (settings.variant.empty() ? "" : " ") +
         settings.variant;
}

Target::Target(const TargetSettings& settings, bool roofline) : fields_(std::make_unique<Json>(Json{{"run", ""}})) {
  if (settings.url.empty()) {
    load(settings, roofline);
    client_.emplace(server_->url(), "");
    client_->set_model(card_->name);
  } else {
    client_.emplace(settings.url, settings.api_key);
    client_->set_model(settings.model.location);
    (*fields_)["url"] = client_->address();
  }
  read_settings();

  std::string name = client_->model().substr(client_->model().rfind('/') + 1);
  if (!settings.url.empty()) name += " at " + client_->address();
  (*fields_)["run"] = run_name(settings, name);
}

Target::~Target() = default;

void Target::load(const TargetSettings& settings, bool roofline) {
  const server::ModelSettings& model = settings.model;
  double start = now_seconds();
  if (roofline) {
    // The devices' start belongs to the load, and their measurement does not.
    const std::vector<DeviceProfile> devices = probe_devices(model.engine);
    const double probed = now_seconds();
    const Plan plan = make_plan(open_model_files(model), devices, model.engine);
    for (const StagePlan& stage : plan.stages) {
      if (stage.device.present) bandwidth_of(stage.device, model.engine.backend);
    }
    start += now_seconds() - probed;
  }
  server_ = std::make_unique<server::Server>(
      server::ServerSettings{.port = 0, .chat_page = false, .model = model, .models_folder = settings.models_folder});
  card_ = server_->load();
  (*fields_)["load_seconds"] = now_seconds() - start;
  fields_->update(engine_fields(*card_, model.engine.backend));
  if (!roofline) return;
  for (const StagePlan& stage : card_->plan.stages)
    bandwidths_.push_back(bandwidth_of(stage.device, model.engine.backend));
  (*fields_)["bytes_per_second"] = bandwidths_;
}

void Target::read_settings() {
  const Json models = client_->call("/v1/models", nullptr);
  const std::vector<Field> listed = Field(models)["data"].items();
  if (client_->model().empty() && !listed.empty()) client_->set_model(listed.front()["id"].text());

  const Json json = client_->try_call("/props", nullptr);
  const Field properties(json);
  Json& fields = *fields_;
  fields["model_filename"] = properties["model_path"].text_or(client_->model());
  fields["synthetic"] = is_synthetic(fields["model_filename"].get<std::string>());
  fields["build_info"] = properties["build_info"].text_or("");
  if (const Field size = properties["default_generation_settings"]["n_ctx"]) fields["n_ctx"] = size.integer(0);
  if (const Field slots = properties["total_slots"]) fields["n_parallel"] = slots.integer(0);
  if (is_pergola() && properties["plan"]) fields.update(plan_fields(properties["plan"]));
}

bool Target::is_pergola() const { return fields_->value("build_info", "").starts_with("pergola"); }

int Target::context() const { return fields_->value("n_ctx", 0); }

std::optional<double> Target::step_limit_seconds(int depth, int streams, bool drafts) const {
  // How many experts several rows choose between them depends on the text.
  if (bandwidths_.empty() || (card_->config.experts.count > 0 && (streams > 1 || drafts))) return std::nullopt;
  const Plan& plan = card_->plan;
  // Nor do offloaded experts' bytes say what share of a step is theirs.
  if (plan.stages.front().experts_only) return std::nullopt;
  // Shards work at once, and wait for each other.
  if (plan.stages.front().shard) return std::nullopt;
  double seconds = 0;
  for (size_t index = 0; index < plan.stages.size(); ++index) {
    const StagePlan& stage = plan.stages[index];
    const StageLayout layout(card_->config, stage.layers(), pool_shape(plan));
    const size_t cache_bytes = layout.layer_page_bytes * layout.attention_layers * depth / page_tokens;
    const double share = static_cast<double>(stage.weight_bytes) / fields_->value("model_size", 1.0);
    const size_t stream_bytes = 2 * layout.state_bytes() * (streams - 1) + cache_bytes * streams;
    seconds +=
        (share * static_cast<double>(plan.decode_bytes) + static_cast<double>(stream_bytes)) / bandwidths_[index];
  }
  return seconds;
}

std::optional<size_t> Target::gpu_bytes_in_use() const {
  if (!card_ || fields_->value("n_gpu_layers", 0) == 0) return std::nullopt;
  size_t bytes = 0;
  for (const GpuInfo& gpu : list_gpus()) {
    const auto holds = [&](const StagePlan& stage) {
      return stage.device.kind == DeviceKind::cuda && stage.device.index == gpu.index;
    };
    if (std::ranges::any_of(card_->plan.stages, holds)) bytes += gpu.total_bytes - gpu.free_bytes;
  }
  return bytes;
}

std::optional<EngineStatus> Target::engine_status() const { return server_ ? server_->status() : std::nullopt; }

void Target::check() const {
  if (!server_) return;
  try {
    server_->tend();
  } catch (const DeviceError& error) {
    spdlog::critical("a device failed: {}", error.what());
    std::_Exit(3);  // Freeing a wedged device's memory may never return.
  }
}

}  // namespace pergola::lab
