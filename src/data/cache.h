// The entries of the cache. An entry is a folder that appears whole, by a rename, and lists the hash of each
// of its files. Jobs share a cache without waiting for each other: if two build the same entry, the slower
// one discards its own.
#pragma once

#include <functional>

#include "src/config/config.h"
#include "src/support/files.h"
#include "src/support/json.h"

namespace upcast {

// Closes the default cache to other users, and removes the half-built entries of jobs that have died.
void open_cache(const Config& config);

// Builds `entry` if it is missing, or has lost or changed a file. `build` fills the folder that it is given,
// and returns metadata, which read_entry_facts() gives back. The folder's parent is scratch space.
void require_entry(const fs::path& entry, const std::function<Json(const fs::path&)>& build);

Json read_entry_facts(const fs::path& entry);

}  // namespace upcast
