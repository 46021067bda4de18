#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <list>
#include <set>

#include "cli/command.h"
#include "cli/options/config_file.h"
#include "core/file.h"
#include "core/strings.h"

namespace pergola {
namespace {

constexpr int config_version = 1;

struct Declared {
  const Command* command = nullptr;
  Options options;
  Action action;
  CLI::App* parser = nullptr;
};

void apply(const Option& option, const std::string& value, std::string_view place) {
  const std::set<std::string_view> path_names = {"FILE", "FOLDER", "MODEL", "OUTPUT"};
  try {
    option.set(path_names.contains(option.value_name) ? expand_home(value) : value);
  } catch (const Error& error) {
    fail("{}: {}", place, error.what());
  }
}

// Options and keys are the same in any letter case, and with _ for -.
std::string plain_name(std::string_view name) {
  std::string plain = lower_case(trim(name));
  std::ranges::replace(plain, '_', '-');
  return plain;
}

const Option* find_key(const Options& options, const std::string& key) {
  for (const char* dashes : {"--", "-"}) {
    if (const Option* option = options.find(dashes + key)) return option;
  }
  return nullptr;
}

void apply_item(const Option& option, const std::vector<std::string>& values, const std::string& place) {
  if (!option.list) return apply(option, fmt::to_string(fmt::join(values, ",")), place);
  for (const std::string& value : values) apply(option, value, place);
}

std::vector<ConfigItem> read_config_file(const std::string& path) {
  const std::string text = read_text_file(expand_home(path));
  try {
    return parse_config(text);
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
}

// Keys at the top serve every command that has them; those under [COMMAND] serve that one. Options that the command
// line gives are left to it.
void apply_file(const std::string& path, const Declared& chosen, const std::list<Declared>& all,
                const std::set<const Option*>& given) {
  std::set<std::pair<std::string, std::string>> seen;
  for (const ConfigItem& item : read_config_file(path)) {
    const std::string section = plain_name(item.section);
    const std::string key = plain_name(item.key);
    const std::string place = fmt::format("{}: line {}: {}", path, item.line, item.key);
    if (!seen.emplace(section, key).second) fail("{}: this is set twice; several values go in one array", place);
    if (key == "config") fail("{}: one file cannot read another; give --config for each", place);
    if (key == "version" && section.empty()) {
      if (item.values == std::vector{std::to_string(config_version)}) continue;
      fail("{}: this release reads version {}", place, config_version);
    }
    const auto in_section = [&](const Declared& declared) {
      return section.empty() || section == declared.command->name;
    };
    if (std::ranges::none_of(all, in_section)) fail("{}: [{}] is not a command", path, section);
    if (std::ranges::none_of(all,
                             [&](const auto& other) { return in_section(other) && find_key(other.options, key); })) {
      fail("{}: no such option; --help lists the names", place);
    }
    const Option* option = find_key(chosen.options, key);
    if (option != nullptr && in_section(chosen) && !given.contains(option)) apply_item(*option, item.values, place);
  }
}

bool looks_like_option(std::string_view argument) {
  return argument.size() > 1 && argument[0] == '-' && (argument[1] == '-' || std::isalpha(argument[1]) != 0);
}

// llama-server's names have one dash and several letters, which a standard parser reads as a cluster: -mg 1 as -m g.
// So every option reaches CLI11 by its first name, and followed by its value.
std::vector<std::string> spell_out(const Declared& chosen, const std::vector<std::string>& arguments) {
  std::vector<std::string> spelled{std::string(chosen.command->name)};
  for (size_t i = 1; i < arguments.size(); ++i) {
    const std::string& argument = arguments[i];
    if (!looks_like_option(argument) || argument == "-h" || argument == "--help") {
      spelled.push_back(argument);
      continue;
    }
    const size_t equals = argument.find('=');
    const std::string name = argument.substr(0, equals);
    const Option* option = chosen.options.find(name.starts_with("--") ? plain_name(name) : name);
    if (option == nullptr) fail("{0} has no option {1}; `pergola {0} --help` lists them", chosen.command->name, name);
    const bool last = i + 1 == arguments.size();
    if (option->value_name.empty()) {
      spelled.push_back(option->names.front() + (equals == std::string::npos ? "" : argument.substr(equals)));
      continue;
    }
    spelled.push_back(option->names.front());
    if (equals != std::string::npos) {
      spelled.push_back(argument.substr(equals + 1));
    } else if (!option->bare_value.empty() && (last || looks_like_option(arguments[i + 1]))) {
      spelled.push_back(option->bare_value);
    } else if (last || (looks_like_option(arguments[i + 1]) && chosen.options.find(arguments[i + 1]) != nullptr)) {
      fail("{} needs a value: {}", name, option->value_name);
    } else {
      spelled.push_back(arguments[++i]);
    }
  }
  return spelled;
}

using Uses = std::vector<std::pair<const Option*, std::string>>;

void add_to_parser(const Option& option, CLI::App& parser, Uses& uses) {
  const std::string others = fmt::to_string(fmt::join(option.names.begin() + 1, option.names.end(), ", "));
  const std::string help = others.empty() ? option.help : fmt::format("{} (also {})", option.help, others);
  CLI::Option* added = option.value_name.empty() ? parser.add_flag(option.names.front())->description(help)
                                                 : parser.add_option(option.names.front())->description(help);
  if (!option.value_name.empty() && !option.positional()) added->type_name(option.value_name);
  added->each([&uses, &option](const std::string& value) { uses.emplace_back(&option, value); });
  if (!option.positional()) added->trigger_on_parse()->group(option.group);
}

}  // namespace

int run_command_line(const std::vector<std::string>& arguments) {
  CLI::App program("Pergola runs the Qwen3.5 family of models on consumer GPUs.", "pergola");
  program.set_version_flag("--version", "pergola " PERGOLA_VERSION);
  std::list<Declared> all;
  const Declared* chosen = nullptr;
  Uses uses;
  for (const Command& command : all_commands()) {
    Declared& declared = all.emplace_back(&command);
    declared.action = declare_all_options(command, declared.options);
    declared.parser = program.add_subcommand(std::string(command.name), std::string(command.summary));
    for (const Option& option : declared.options.all()) add_to_parser(option, *declared.parser, uses);
    if (!arguments.empty() && lower_case(arguments.front()) == command.name) chosen = &declared;
  }

  std::vector<std::string> reversed = chosen != nullptr ? spell_out(*chosen, arguments) : arguments;
  std::ranges::reverse(reversed);
  try {
    program.parse(reversed);
  } catch (const CLI::Success& finished) {
    return program.exit(finished);
  } catch (const CLI::ParseError& error) {
    if (chosen == nullptr) fail("'{}' is not a command; `pergola --help` lists them", arguments.front());
    fail("{}", error.what());
  }
  if (chosen == nullptr) {
    fmt::print("{}", program.help());
    return 2;
  }

  std::set<const Option*> given;
  for (const auto& use : uses) given.insert(use.first);
  for (const auto& [option, value] : uses) {
    if (!option->set) apply_file(value, *chosen, all, given);
  }
  for (const auto& [option, value] : uses) {
    if (option->set) apply(*option, value, option->names.front());
  }
  return chosen->action();
}

}  // namespace pergola
