#include <memory>

#include "cli/command.h"
#include "cli/options/model_options.h"

namespace pergola {

Action declare_pull(Options& options) {
  const auto model = std::make_shared<std::string>();
  options.add("MODEL", "MODEL", "owner/repo[:branch or quant]", text_into(*model));
  return [model] {
    if (model->empty()) fail("pull needs a model, such as Qwen/Qwen3.5-0.8B");
    fmt::print("{}\n", pull_model(*model, terminal_hub_options()));
    return 0;
  };
}

}  // namespace pergola
