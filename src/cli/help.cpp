#include "src/cli/help.h"

#include <fmt/format.h>

#include "src/config/reference.h"

namespace upcast {

std::string program_help() {
  constexpr size_t kColumn = 12;
  std::string text =
      "Usage: [mpirun -np N] upcast COMMAND [CONFIG.yaml | RUN_DIR] [key=value ...]\n\nCommands:\n";
  for (const Command& command : commands()) text += help_row(command.name, command.summary, kColumn);
  return text +
         "\n`upcast COMMAND --help` has a command's examples and main keys. `upcast config --help` has every "
         "key.\n`upcast --version` prints the version.\n";
}

std::string command_help(const Command& command) {
  constexpr size_t kColumn = 22;
  std::string text =
      fmt::format("Usage: {}upcast {} {}\n\n{}\nExamples:\n", command.uses_ranks ? "[mpirun -np N] " : "",
                  command.name, command.operands, wrapped(command.summary + ". " + command.details, ""));
  for (const auto& [line, effect] : command.examples) text += fmt::format("  # {}\n  {}\n", effect, line);
  if (!command.options.empty()) text += "\nOptions:\n";
  for (const auto& [name, value, help] : command.options)
    text += help_row(fmt::format("--{} {}", name, value), help, kColumn);
  if (command.lists_every_key) text += "\nEvery key, with its default:\n" + config_help();
  if (!command.keys.empty()) {
    text += fmt::format("\nMain keys, with their defaults:\n{}\n`upcast config --help` lists every key.\n",
                        keys_help(command.keys));
  }
  return text;
}

}  // namespace upcast
