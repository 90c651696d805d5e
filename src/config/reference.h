// The schema, as text for people.
#pragma once

#include <string>

namespace upcast {

// Every key with its default and meaning, for --help.
std::string config_help();

// The same as Markdown tables: the reference part of docs/config.md.
std::string config_reference();

}  // namespace upcast
