#include "cli/options/lab_options.h"

#include <spdlog/spdlog.h>

#include <iomanip>
#include <sstream>

#include "cli/options/model_options.h"
#include "core/strings.h"

namespace pergola {
namespace {

constexpr size_t max_values = 4096;

Options server_options(server::ModelSettings& model) {
  Options options;
  declare_model_options(options, model);
  declare_engine_options(options, model.engine);
  return options;
}

void apply(server::ModelSettings& model, const std::string& option, const std::string& value) {
  server_options(model).find(option)->set(value);
}

// Commas mean something else in --kv, -ts and --devices.
bool holds_numbers(const Option& option, const std::string& value) {
  return (option.value_name == "N" || option.value_name.starts_with("N|")) &&
         value.find_first_of(",-", 1) != std::string::npos;
}

std::string given_text(const std::string& text) {
  if (trim(text).empty()) fail("the value is empty");
  return std::string(trim(text));
}

}  // namespace

std::vector<int> parse_numbers(std::string_view text, int least, int most) {
  std::vector<int> numbers;
  if (trim(text).empty()) fail("expected a number, a list such as 1,2,4 or a range such as 1-16*2");
  for (const std::string_view item : split(text, ',')) {
    const size_t dash = item.find('-', 1);
    const size_t sign = item.find_first_of("+*", dash);
    const int64_t first = parse_integer(item.substr(0, dash), least, most);
    const int64_t last = dash == item.npos ? first : parse_integer(item.substr(dash + 1, sign - dash - 1), first, most);
    const bool multiplies = sign != item.npos && item[sign] == '*';
    const int64_t step = sign == item.npos ? 1 : parse_integer(item.substr(sign + 1), multiplies ? 2 : 1, INT32_MAX);
    if (multiplies && first <= 0) fail("the range '{}' multiplies, so it must start above 0", item);
    for (int64_t number = first; number <= last; number = multiplies ? number * step : number + step) {
      if (numbers.size() == max_values)
        fail("'{}' has more than {} values; give a step, as in 0-64K+8K", text, max_values);
      numbers.push_back(static_cast<int>(number));
    }
    // "32,768" is one number to many people, and 32 and 768 to this.
    if (trim(item).size() > 1 && trim(item)[0] == '0' && std::isdigit(static_cast<unsigned char>(trim(item)[1])) != 0) {
      fail("commas part the values of a list, so write '{}' without them", text);
    }
  }
  return numbers;
}

Setter numbers_into(std::vector<int>& target, int least, int most) {
  return [=, &target](const std::string& text) {
    std::ranges::copy(parse_numbers(text, least, most), std::back_inserter(target));
  };
}

void Sweep::add_value(const std::string& option, const std::string& value) {
  server::ModelSettings trial;
  apply(trial, option, value);
  const auto axis = std::ranges::find(axes_, option, &Axis::option);
  (axis != axes_.end() ? *axis : axes_.emplace_back(option)).values.push_back(value);
}

void Sweep::declare(Options& options) {
  server::ModelSettings unused;
  const Options originals = server_options(unused);
  for (const Option& original : originals.all()) {
    Option& option = options.add(original.names.front(), "", "", {});
    option = original;
    const std::string& name = original.names.front();
    if (!name.starts_with('-') || name == "--model") {
      option.set = [this](const std::string& text) { models_.push_back(given_text(text)); };
    } else if (!original.group.empty()) {  // Those that are ignored keep their setter, which only warns.
      option.set = [this, original, name](const std::string& text) {
        if (!holds_numbers(original, text)) return add_value(name, text);
        for (const int number : parse_numbers(text, -1, INT32_MAX)) add_value(name, std::to_string(number));
      };
    }
  }
  options.group("Another server");
  options
      .add("--url", "URL", "Measure this OpenAI-compatible server; MODEL is then the name to ask for",
           [this](const std::string& text) { urls_.push_back(given_text(text)); })
      .list = true;
  options.add("--url-key", "KEY", "Its API key", [this](const std::string& text) { api_key_ = given_text(text); });
  options.group("Results");
  options.add("--label", "TEXT", "The run's name", text_into(label_));
}

std::vector<lab::TargetSettings> Sweep::targets() const {
  if (!urls_.empty() && !axes_.empty())
    fail("{} cannot be set on another server; start that one with it", axes_.front().option);
  if (urls_.size() > 1 && !api_key_.empty())
    fail("--url-key would be sent to every --url; measure one at a time, with --save");
  std::vector<lab::TargetSettings> targets;
  for (const std::string& url : urls_.empty() ? std::vector<std::string>(1) : urls_) {
    for (const std::string& model : models_.empty() ? std::vector<std::string>(1) : models_) {
      targets.push_back({.url = url, .api_key = api_key_, .model = {.location = model}, .label = label_});
    }
  }
  for (const auto& [option, values] : axes_) {
    if (targets.size() * values.size() > max_values) fail("the sweep has more than {} combinations", max_values);
    for (const lab::TargetSettings& partial : std::exchange(targets, {})) {
      for (const std::string& value : values) {
        lab::TargetSettings& target = targets.emplace_back(partial);
        apply(target.model, option, value);
        if (values.size() > 1)
          target.variant += fmt::format("{}{} {}", target.variant.empty() ? "" : " ", option, value);
      }
    }
  }
  return targets;
}

lab::TargetSettings Sweep::vary(const lab::TargetSettings& base, const std::string& changes) {
  lab::TargetSettings target{.url = base.url, .api_key = base.api_key, .model = base.model};
  Options options = server_options(target.model);
  options.add("--url", "URL", "", [&target](const std::string& url) {
    target = {.url = given_text(url)};  // Neither the key nor the model's name is for that server.
  });
  options.add("--url-key", "KEY", "", text_into(target.api_key));
  std::error_code no_path;
  const bool is_path = std::filesystem::exists(changes, no_path);  // It may have spaces.
  if (is_path) {
    target = {.model = base.model};
    target.model.location = changes;
    return target;
  }
  std::istringstream words(changes);
  for (std::string word; words >> std::quoted(word);) {
    const size_t equals = word.starts_with('-') ? word.find('=') : word.npos;
    const Option* option = options.find(word.starts_with('-') ? word.substr(0, equals) : "--model");
    if (option == nullptr) fail("{} is not an option of the model or the engine", word);
    const std::string& name = option->names.front();
    std::string value = word.starts_with('-') ? (equals == word.npos ? "true" : word.substr(equals + 1)) : word;
    if (word.starts_with('-') && equals == word.npos && !option->value_name.empty() && !(words >> std::quoted(value))) {
      fail("{} needs a value: {}", word, option->value_name);
    }
    option->set(value);
    if (name == "--model" || name.starts_with("--url")) continue;
    if (!target.url.empty()) fail("{} cannot be set on another server; start that one with it", name);
    target.variant += fmt::format("{}{} {}", target.variant.empty() ? "" : " ", name, value);
  }
  return target;
}

void locate_target(lab::TargetSettings& target) {
  if (target.url.empty()) locate_model(target.model);
}

void declare_sampling_options(Options& options, lab::Sampling& sampling) {
  const auto exactly_into = [](double& target, double most) {
    return [&target, most](const std::string& text) { target = parse_number(text, 0, most); };
  };
  options.add("--temp,--temperature", "X", fmt::format("Temperature ({})", sampling.temperature),
              exactly_into(sampling.temperature, 100));
  options.add("--top-k", "N", fmt::format("Top-k ({})", sampling.top_k), integer_into(sampling.top_k, 0));
  options.add("--top-p", "X", fmt::format("Top-p ({})", sampling.top_p), exactly_into(sampling.top_p, 1));
  options.add("--seed,-s", "N", "Seed of the prompts and of sampling (0)", integer_into(sampling.seed, 0, 1 << 30));
}

void declare_output_options(Options& options, lab::OutputSettings& output) {
  using Format = lab::OutputFormat;
  options.group("Results");
  options.add("--output,-o", "md|jsonl|json|csv|html", "The format of standard output (md)",
              choice_into(output.format, {{"md", Format::table},
                                          {"table", Format::table},
                                          {"jsonl", Format::json_lines},
                                          {"json", Format::json},
                                          {"csv", Format::csv},
                                          {"html", Format::html}}));
  options.add("--save", "FILE", "Also add each result to this file of JSON Lines", text_into(output.save));
  options.add("--report", "FILE", "Also write an HTML page with charts", text_into(output.report));
  options
      .add("--show", "FILE", "Put saved results before the new ones; without a model, show only those",
           [&output](const std::string& path) { output.shown.emplace_back(path); })
      .list = true;
}

int measure_each(const std::vector<lab::TargetSettings>& targets, lab::Results& results,
                 const std::function<bool(const lab::TargetSettings&)>& measure) {
  // The server's line for each request would bury the results; --verbose keeps it.
  if (spdlog::get_level() == spdlog::level::info) spdlog::set_level(spdlog::level::warn);
  bool whole = true;
  for (const lab::TargetSettings& target : targets) {
    try {
      whole &= measure(target);
    } catch (const Error& error) {
      spdlog::error("{}{}{}", target.variant, target.variant.empty() ? "" : ": ", error.what());
      whole = false;
    }
  }
  results.finish();
  return whole ? 0 : 1;
}

}  // namespace pergola
