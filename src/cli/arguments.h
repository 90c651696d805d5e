// The words that follow a command's name.
#pragma once

#include <span>
#include <string>

#include "src/cli/command_list.h"

namespace upcast {

// An option is "--name VALUE" or "--name=VALUE". Throws InputError for one that the command lacks.
Arguments parse_arguments(const Command& command, std::span<const std::string> words);

}  // namespace upcast
