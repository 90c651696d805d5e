// What a command says and does when its memory plan does not fit.
#pragma once

#include <span>

#include "src/data/token_store.h"
#include "src/engine/memory_plan.h"

namespace upcast {

using Stores = std::span<const TokenStore* const>;

// Where the longest example came from, as TokenStore::origin has it.
std::string longest_origin(Stores stores);

// Advice for a message: the data.max_length, and related settings, under which every example fits in memory.
// Nothing if the longest example already fits by itself, or if even a very short one would not.
std::optional<std::string> length_remedy(const Model& model, const Config& config, const Hardware& hardware,
                                         const Workload& workload);

// `workload` is that of the stores. Throws InputError, naming the example, if the longest needs clearly more
// memory than there is. Any other plan that does not fit gets a warning, because the sizes are estimates.
void check_memory(const Model& model, const Config& config, const Hardware& hardware,
                  const Workload& workload, Stores stores);

}  // namespace upcast
