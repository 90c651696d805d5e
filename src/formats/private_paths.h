// Tools such as transformers record local paths in a model's JSON files. Upcast's outputs are meant to be
// shared, so these functions remove such paths.
#pragma once

#include "src/support/files.h"
#include "src/support/json.h"

namespace upcast {

// Whether `path` has a home folder in it, or the name of the user who runs this.
bool gives_away_user(const std::string& path);
// `text`, with `*` in place of the current user's name.
std::string without_user_names(std::string text);

// `settings` without the members, at any depth, that hold a path on someone's machine. Tokens, templates and
// stop strings stay, whatever they look like.
Json without_private_paths(const Json& settings);

// The text of a JSON file of settings without those members. One that has none keeps its bytes. Throws
// InputError if it is not JSON.
std::string read_without_private_paths(const fs::path& file);
void copy_without_private_paths(const fs::path& from, const fs::path& to);

}  // namespace upcast
