// The schema, as text for people.
#pragma once

#include <string>

#include "src/config/config.h"

namespace upcast {

// Every key with its default and meaning, for --help.
std::string config_help();

// The keys that the user set, and as comments the others that most runs need, each with its meaning. Paths
// that lie beside `file` are written relative to it. `file` is empty if it is not known where the text will
// go.
std::string starter_config(const Config& config, const std::filesystem::path& file);

// Every key, as Markdown tables: the reference part of docs/config.md.
std::string config_reference();

}  // namespace upcast
