#include <memory>

#include "cli/command.h"
#include "cli/options/model_options.h"

namespace pergola {

Action declare_plan(Options& options) {
  const auto model = std::make_shared<server::ModelSettings>();
  declare_model_options(options, *model);
  declare_engine_options(options, model->engine);
  return [model] {
    locate_model(*model);
    const ModelFiles files = open_model_files(*model);
    const Plan plan = make_plan(files, probe_devices(model->engine), model->engine);
    fmt::print("{} ({})\n{}", files.trunk->name(), files.trunk->description(), describe(plan));
    return 0;
  };
}

}  // namespace pergola
