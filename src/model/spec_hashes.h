// What a model computes besides its weights, however its config.json spells that.
#pragma once

#include <map>

#include "src/model/spec.h"

namespace upcast {

// A hash for each aspect. Adapters store them, so an aspect's hash must not change: add another name instead.
std::map<std::string, std::string> spec_hashes(const ModelSpec& spec);

}  // namespace upcast
