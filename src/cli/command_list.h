// What each command takes, and what its help says.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "src/cli/commands.h"

namespace upcast {

struct Option {
  std::string name;   // without the dashes
  std::string value;  // what the help calls it; empty if the option takes none
  std::string help;
};

// tests/runs/test_help.py runs each one.
struct Example {
  std::string line;
  std::string effect;
};

struct Command {
  std::string name;
  std::string summary;
  // Null if a module of the Python package reads the arguments, gives the help and does the work.
  int (*run)(dist::Job&, const Arguments&) = nullptr;
  std::string python_module;

  std::string operands = "[CONFIG.yaml | RUN_DIR] [key=value ...]";
  bool takes_folders = false;  // in place of a config and settings
  bool uses_ranks = false;
  std::string details;
  std::vector<Example> examples;
  std::vector<Option> options;
  std::vector<std::string> keys;  // or sections: those that matter most to it
  bool lists_every_key = false;
};

// In the order of the help.
const std::vector<Command>& commands();
const Command* find_command(std::string_view name);

}  // namespace upcast
