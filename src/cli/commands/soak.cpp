#include "lab/soak/soak.h"

#include <spdlog/spdlog.h>

#include <memory>

#include "cli/command.h"
#include "cli/options/model_options.h"

namespace pergola {
namespace {

struct SoakOptions {
  lab::TargetSettings target;
  lab::SoakSettings soak;
};

void declare_traffic(Options& options, SoakOptions& given) {
  lab::SoakSettings& soak = given.soak;
  options.group("Soak");
  options.add("--requests", "N", "Stop after so many requests (2000, unless --duration is given)",
              integer_into(soak.requests, 1));
  options.add("--duration", "SECONDS", "Stop after so long", number_into(soak.seconds, 1, 1e8));
  options.add("--agents", "N", "Clients at once (8)", integer_into(soak.agents, 1, 128));
  options.add("--switch-every", "N", "Requests between model switches; 0 is never (250)",
              integer_into(soak.switch_every, 0));
  options.add("--models-dir", "FOLDER", "Switch among these models too; without it, MODEL is loaded again",
              text_into(given.target.models_folder));
  options.add("--tolerance", "X", "How far rounding may move a log-probability (1.5)",
              number_into(soak.tolerance, 0, 100));
  options.add("--patience", "SECONDS", "A longer wait is a hang (300)", number_into(soak.patience_seconds, 0.1, 1e6));
  options.add("--seed,-s", "N", "Seed of the conversations (0)", integer_into(soak.seed, 0, 1 << 30));
}

int soak(SoakOptions& given) {
  if (given.soak.requests == 0 && given.soak.seconds == 0) given.soak.requests = 2000;
  locate_model(given.target.model);
  // The server warns of each request that is broken off; --verbose keeps that.
  if (spdlog::get_level() >= spdlog::level::info) spdlog::set_level(spdlog::level::err);
  const lab::Target target(given.target, false);
  return lab::run_soak(target, given.soak) ? 0 : 1;
}

}  // namespace

Action declare_soak(Options& options) {
  const auto given = std::make_shared<SoakOptions>();
  // Small, so that the queue, the pool and the host's cache are all full within seconds.
  given->target.model.engine = {
      .context = lab::least_soak_context, .slot_count = 4, .host_cache_bytes = size_t{64} << 20};
  declare_model_options(options, given->target.model);
  declare_traffic(options, *given);
  declare_engine_options(options, given->target.model.engine);
  return [given] { return soak(*given); };
}

}  // namespace pergola
