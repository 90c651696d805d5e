// The schema, as text for people.
#pragma once

#include <string>
#include <vector>

#include "src/config/config.h"

namespace upcast {

// `text` in lines of at most 100 columns, each of which starts with `margin`.
std::string wrapped(const std::string& text, const std::string& margin);
// An entry of a help's list, with `meaning` from `column` on.
std::string help_row(const std::string& term, const std::string& meaning, size_t column);

// Every key with its default, type and meaning, for `upcast config --help`.
std::string config_help();
// These keys or sections, more briefly, for the help of another command.
std::string keys_help(const std::vector<std::string>& names);

// The config that `upcast init` writes: the keys that the user set and, commented out, the others that most
// runs need, each with its help. Paths within the folder of `file` are written relative to that folder.
// `file` is empty when the config goes to stdout. With `has_json_schema`, it points editors to the
// kJsonSchemaFile beside it.
std::string starter_config(const Config& config, const std::filesystem::path& file,
                           bool has_json_schema = false);

// Every key, as Markdown tables: the reference part of docs/config.md.
std::string config_reference();

}  // namespace upcast
