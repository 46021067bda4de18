#include "formats/hub.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdlib>
#include <optional>

#include "core/file.h"
#include "core/installation.h"
#include "core/mapped_file.h"
#include "core/strings.h"
#include "formats/hub_client.h"
#include "formats/names.h"
#include "formats/synthetic.h"
#include "formats/tower.h"

namespace pergola {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<std::string>;

constexpr const char* default_model = "Qwen/Qwen3.5-0.8B";
constexpr const char* stand_in_model = "HuggingFaceTB/SmolLM2-135M-Instruct";
constexpr const char* usual_quant = "Q4_K_M";

std::string variable(const char* name, const std::string& otherwise = "") {
  const char* value = std::getenv(name);
  return value == nullptr || *value == 0 ? otherwise : value;
}

struct HubName {
  std::string repository;
  std::string variant;  // A branch or a quant.
};

std::optional<HubName> parse_hub_name(std::string_view model) {
  for (const std::string_view prefix : {"https://", "huggingface.co/", "hf.co/"}) {
    if (model.starts_with(prefix)) model.remove_prefix(prefix.size());
  }
  const size_t colon = std::min(model.find(':'), model.size());
  HubName name{std::string(model.substr(0, colon)), std::string(model.substr(std::min(colon + 1, model.size())))};
  const bool is_repository = std::ranges::count(name.repository, '/') == 1 && is_safe_path(name.repository) &&
                             escape_url(name.repository, "/") == name.repository;
  return is_repository && (name.variant.empty() || is_safe_path(name.variant)) ? std::optional(name) : std::nullopt;
}

bool has(const Paths& paths, const std::string& path) { return std::ranges::find(paths, path) != paths.end(); }

// The files of a safetensors model; none if it is not whole.
Paths choose_folder(const Paths& paths) {
  Paths chosen;
  for (const std::string& path : paths) {
    if (!path.ends_with(".safetensors") || path.find('/') != std::string::npos) continue;
    if (!std::ranges::all_of(split_file_parts(path), [&](const std::string& part) { return has(paths, part); }))
      return {};
    chosen.push_back(path);
  }
  if (chosen.empty() || !has(paths, "config.json") || !has(paths, "tokenizer.json")) return {};
  for (const char* companion :
       {"model.safetensors.index.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja",
        "chat_template.json", "preprocessor_config.json", "tokenizer.json", "config.json"}) {
    if (has(paths, companion)) chosen.emplace_back(companion);
  }
  return chosen;
}

Paths gguf_models(const Paths& paths) {
  Paths models;
  std::ranges::copy_if(paths, std::back_inserter(models), is_gguf_model_name);
  return models;
}

// The parts of the GGUF model whose name ends in `quant`. The shortest name wins, so Q4_K_M is not UD-Q4_K_M.
Paths choose_gguf(const Paths& paths, const std::string& quant) {
  const std::string wanted = lower_case(model_file_stem(quant));
  std::string best;
  for (const std::string& path : gguf_models(paths)) {
    const std::string stem = "-" + lower_case(model_file_stem(path));
    const bool matches = stem.ends_with("-" + wanted) || stem.ends_with("." + wanted) || stem.ends_with("_" + wanted);
    if (matches && (best.empty() || model_file_stem(path).size() < model_file_stem(best).size())) best = path;
  }
  const Paths parts = split_file_parts(best);
  return std::ranges::all_of(parts, [&](const std::string& part) { return has(paths, part); }) ? parts : Paths();
}

// What a branch offers when no quant is named. A cache may hold just one of many quants, so there only the usual one
// counts.
Paths choose_unnamed(const Paths& paths, bool is_whole_list) {
  Paths chosen = choose_folder(paths);
  if (chosen.empty()) chosen = choose_gguf(paths, usual_quant);
  const Paths models = gguf_models(paths);
  return chosen.empty() && is_whole_list && models.size() == 1 ? choose_gguf(paths, models[0]) : chosen;
}

std::string location_in(const fs::path& snapshot, const Paths& chosen) {
  return is_gguf_model_name(chosen[0]) ? snapshot / chosen[0] : snapshot;
}

Paths paths_of(const HubRevision& revision) {
  Paths paths;
  for (const HubFile& file : revision.files) paths.push_back(file.path);
  return paths;
}

// With no `quant`, what the branch offers by default.
std::optional<std::string> find_cached(const HubRepository& repository, const std::string& branch,
                                       const std::string& quant, bool accept_any) {
  const fs::path snapshot = repository.cached_snapshot(branch);
  if (snapshot.empty()) return std::nullopt;
  Paths paths;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot)) {
    if (entry.is_regular_file()) paths.push_back(entry.path().lexically_relative(snapshot));
  }
  // Only the hub knows whether Q4_K_M means UD-Q4_K_M, or a file that is not here.
  if (!accept_any && lower_case(quant).find("ud-") == std::string::npos) {
    std::erase_if(paths, [&](const std::string& path) { return path.find("-UD-") != std::string::npos; });
  }
  const Paths chosen = quant.empty() ? choose_unnamed(paths, accept_any) : choose_gguf(paths, quant);
  return chosen.empty() ? std::nullopt : std::optional(location_in(snapshot, chosen));
}

[[noreturn]] void explain_choices(const HubRepository& repository, const HubName& name, const Paths& main_paths) {
  Paths choices;
  for (const std::string& path : gguf_models(main_paths)) {
    const std::string stem = model_file_stem(path);
    const size_t dynamic = stem.rfind("-UD-");
    choices.push_back(stem.substr((dynamic != std::string::npos ? dynamic : stem.find_last_of("-.")) + 1));
  }
  try {
    if (choices.empty()) choices = repository.branches();
  } catch (const HubRefusal&) {
    // Mirrors may not list branches.
  }
  std::erase(choices, "main");
  const std::string problem = name.variant.empty()
                                  ? "no model on its main branch that Pergola can choose"
                                  : fmt::format("no model under the branch or quant \"{}\"", name.variant);
  if (choices.empty()) fail("{} has {}", name.repository, problem);
  fail("{} has {}. Write {}:NAME, with one of {}", name.repository, problem, name.repository, fmt::join(choices, ", "));
}

std::string pull(const HubName& name, const HubOptions& options) {
  const HubRepository repository(name.repository, options);
  std::string branch = "main";
  HubRevision revision = repository.list(branch);
  const Paths main_paths = paths_of(revision);
  Paths chosen = name.variant.empty() ? choose_unnamed(main_paths, true) : choose_gguf(main_paths, name.variant);
  if (chosen.empty() && !name.variant.empty()) {
    try {
      branch = name.variant;
      revision = repository.list(branch);
      chosen = choose_unnamed(paths_of(revision), true);
    } catch (const HubRefusal&) {
      // Neither a quant nor a branch.
    }
  }
  if (chosen.empty()) explain_choices(repository, name, main_paths);
  // In this order, which links the files by which a cached model is recognised last.
  Paths order = is_gguf_model_name(chosen[0]) ? rank_tower_files(paths_of(revision), chosen[0], true) : Paths();
  order.resize(std::min<size_t>(order.size(), 1));
  order.insert(order.end(), chosen.begin(), chosen.end());
  HubRevision wanted{revision.commit};
  for (const std::string& path : order)
    wanted.files.push_back(*std::ranges::find(revision.files, path, &HubFile::path));
  return location_in(repository.download(branch, wanted), chosen);
}

std::string find_or_pull(const HubName& name, const HubOptions& options) {
  const HubRepository repository(name.repository, options);
  const auto cached = [&](bool accept_any) {
    const auto on_main = find_cached(repository, "main", name.variant, accept_any);
    return on_main || name.variant.empty() ? on_main : find_cached(repository, name.variant, "", accept_any);
  };
  if (const auto location = cached(false)) return *location;
  try {
    return pull(name, options);
  } catch (const NetworkError&) {
    if (const auto location = cached(true)) return *location;
    throw;
  }
}

// Beside an installed program, or in the checkout that built it.
fs::path tiny_model() {
  const fs::path installed = installed_data_folder() / "models/tiny";
  return fs::exists(installed) ? installed : program_prefix().parent_path().parent_path() / "models/tiny";
}

std::string resolve_default(const HubOptions& options) {
  const auto substitute = [&](const std::string& location, const char* cause) {
    if (options.notice) {
      options.notice(fmt::format("The default model, {}, {}; using {} instead.", default_model, cause, stand_in_model));
    }
    return location;
  };
  try {
    try {
      return find_or_pull({default_model}, options);
    } catch (const HubRefusal&) {
      return find_or_pull({substitute(stand_in_model, "is refused by this hub")}, options);
    }
  } catch (const Error& error) {
    if (dynamic_cast<const NetworkError*>(&error) == nullptr && dynamic_cast<const HubRefusal*>(&error) == nullptr)
      throw;
    if (const auto location = find_cached(HubRepository(stand_in_model, options), "main", "", false)) {
      return substitute(*location, "cannot be downloaded now");
    }
    fail("{}. Name a model on this machine, or try the tiny test model: {}", error.what(), tiny_model().string());
  }
}

template <typename Action>
std::string using_cache(const Action& action) {
  try {
    return action();
  } catch (const fs::filesystem_error& error) {
    fail("cannot use {}: {}", error.path1().string(), error.code().message());
  }
}

}  // namespace

HubOptions HubOptions::from_environment() {
  const fs::path home = variable("HF_HOME", variable("XDG_CACHE_HOME", variable("HOME") + "/.cache") + "/huggingface");
  const std::string offline = lower_case(variable("HF_HUB_OFFLINE"));
  HubOptions options{.endpoint = variable("HF_ENDPOINT", "https://huggingface.co"),
                     .token = variable("HF_TOKEN"),
                     .cache = variable("HF_HUB_CACHE", home / "hub"),
                     .offline = offline == "1" || offline == "true" || offline == "yes" || offline == "on"};
  options.endpoint.erase(options.endpoint.find_last_not_of('/') + 1);
  const fs::path token_path = variable("HF_TOKEN_PATH", home / "token");
  std::error_code ignored;
  if (options.token.empty() && fs::is_regular_file(token_path, ignored)) options.token = MappedFile(token_path).text();
  options.token = std::string(trim(without_byte_order_mark(options.token)));
  return options;
}

std::string pull_model(const std::string& model, const HubOptions& options) {
  return using_cache([&] {
    if (model.empty()) return resolve_default(options);
    const std::optional<HubName> name = parse_hub_name(model);
    if (!name) fail("\"{}\" is not a model on the hub: write owner/repo, owner/repo:BRANCH or owner/repo:QUANT", model);
    return options.offline ? find_or_pull(*name, options) : pull(*name, options);
  });
}

std::string resolve_model(const std::string& model, const HubOptions& options) {
  return using_cache([&]() -> std::string {
    if (model.empty()) return resolve_default(options);
    const std::string path = expand_home(model);
    if (is_synthetic(model) || fs::exists(path)) return path;
    const std::optional<HubName> name = parse_hub_name(model);
    if (!name || name->repository.ends_with(".gguf")) {
      fail(
          "{} does not exist. A model is a folder, a GGUF file, owner/repo[:branch or quant] or "
          "synthetic:SHAPE:WEIGHTS",
          path);
    }
    try {
      return find_or_pull(*name, options);
    } catch (const HubRefusal& refusal) {
      fail("there is no folder {}, and {}", model, refusal.what());
    }
  });
}

}  // namespace pergola
