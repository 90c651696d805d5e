// The schema, as text for people.
#pragma once

#include <string>

#include "src/config/config.h"

namespace upcast {

// Every key with its default and meaning, for --help.
std::string config_help();

// The config that `upcast init` writes: the keys that the user set and, commented out, the others that most
// runs need, each with its help. Paths within the folder of `file` are written relative to that folder.
// `file` is empty when the config goes to stdout.
std::string starter_config(const Config& config, const std::filesystem::path& file);

// Every key, as Markdown tables: the reference part of docs/config.md.
std::string config_reference();

}  // namespace upcast
