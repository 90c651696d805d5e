// The members of a sweep: every combination of the swept values, each with the name of its folder.
#pragma once

#include <functional>

#include "src/config/collector.h"

namespace upcast {

// Makes a config of collected values, and throws InputError if they have a problem.
using ResolveConfig = std::function<Config(const Collector&)>;

// `collected` has a sweep. The last swept key varies fastest. A member is named after its values, so that it
// keeps its folder when the lists grow or change order. Throws InputError if a key cannot be swept.
Config expand_sweep(const Collector& collected, const std::vector<Key>& keys, const ResolveConfig& resolve);

// Nothing if a sweep may vary the key or section.
std::optional<std::string> why_not_swept(const std::string& key);

}  // namespace upcast
