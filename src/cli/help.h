// What --help prints.
#pragma once

#include <string>

#include "src/cli/command_list.h"

namespace upcast {

std::string program_help();
std::string command_help(const Command& command);

}  // namespace upcast
