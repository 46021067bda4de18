#include <fmt/ranges.h>

#include <memory>

#include "cli/command.h"
#include "core/strings.h"

namespace pergola {
namespace {

template <typename Words>
std::string spaced(const Words& words) {
  return fmt::to_string(fmt::join(words, " "));
}

// The literal values in a name such as "N|all|auto".
std::string choices_of(const Option& option) {
  std::vector<std::string_view> choices = split(option.value_name, '|');
  std::erase_if(choices, [](std::string_view choice) { return lower_case(choice) != choice; });
  return spaced(choices);
}

bool takes_path(const Option& option) {
  return std::ranges::any_of(std::initializer_list<const char*>{"FILE", "FOLDER", "MODEL", "OUTPUT", "OTHER"},
                             [&](const char* name) { return option.value_name == name; });
}

// Those that --help lists.
std::vector<Option> options_of(const Command& command) {
  Options options;
  declare_all_options(command, options);
  std::vector<Option> listed = options.all();
  std::erase_if(listed, [](const Option& option) { return option.group.empty(); });
  return listed;
}

// Paths are left to the shell, which completes them where the function offers nothing.
std::string bash_script() {
  std::vector<std::string_view> commands;
  std::string values;
  std::string others;
  for (const Command& command : all_commands()) {
    commands.push_back(command.name);
    std::vector<std::string> names{"--help"};
    std::string arguments;
    for (const Option& option : options_of(command)) {
      if (option.positional()) {
        arguments += choices_of(option);
        continue;
      }
      std::ranges::copy(option.names, std::back_inserter(names));
      if (choices_of(option).empty()) continue;
      for (const std::string& name : option.names) {
        values += fmt::format("    '{} {}') words='{}' ;;\n", command.name, name, choices_of(option));
      }
    }
    others += fmt::format("    '{} '*) [[ $word == -* ]] && words='{}' || words='{}' ;;\n", command.name, spaced(names),
                          arguments);
  }
  return fmt::format(R"(_pergola() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} words=
  case "${{COMP_WORDS[1]}} ${{COMP_WORDS[COMP_CWORD - 1]}}" in
{}{}  esac
  ((COMP_CWORD > 1)) || words='{} --help --version'
  COMPREPLY=($(compgen -W "$words" -- "$word"))
}}
complete -o default -F _pergola pergola
)",
                     values, others, spaced(commands));
}

std::string fish_quoted(std::string_view text) {
  std::string quoted = "'";
  for (const char letter : text) quoted.append(letter == '\'' || letter == '\\' ? "\\" : "").push_back(letter);
  return quoted + "'";
}

std::string fish_script() {
  std::string script;
  for (const Command& command : all_commands()) {
    script += fmt::format("complete -c pergola -n __fish_use_subcommand -f -a {} -d {}\n", command.name,
                          fish_quoted(command.summary));
    for (const Option& option : options_of(command)) {
      const std::string choices = choices_of(option);
      if (option.positional() && choices.empty()) continue;
      script += fmt::format("complete -c pergola -n '__fish_seen_subcommand_from {}'", command.name);
      if (option.positional()) {
        script += " -f";
      } else {
        for (const std::string& name : option.names) {
          script += name.starts_with("--") ? " -l " + name.substr(2) : " -o " + name.substr(1);
        }
        if (!option.value_name.empty()) script += takes_path(option) ? " -r" : " -x";
      }
      if (!choices.empty()) script += " -a " + fish_quoted(choices);
      script += fmt::format(" -d {}\n", fish_quoted(option.help));
    }
  }
  return script;
}

}  // namespace

Action declare_completion(Options& options) {
  using Writer = std::string (*)();
  const auto writer = std::make_shared<Writer>(bash_script);
  options.add("SHELL", "bash|fish", "The shell (bash); zsh reads bash's script",
              choice_into<Writer>(*writer, {{"bash", bash_script}, {"zsh", bash_script}, {"fish", fish_script}}));
  return [writer] {
    fmt::print("{}", (*writer)());
    return 0;
  };
}

}  // namespace pergola
