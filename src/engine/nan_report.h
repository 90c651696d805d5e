// Explains a batch that went wrong, by replaying it with a probe on every operation.
#pragma once

#include "src/engine/engine.h"

namespace upcast {

// Collective. Throws NumericalError if any tensor of the replay is not finite, naming the first, its rank and
// example, the magnitudes before it and the setting to change. `updated` is whether training has changed the
// adapter yet.
void probe_batch(Engine& engine, const TokenStore& store, const Task& task, const Walk& walk, bool updated);

// Like probe_batch(), for a batch whose loss or gradients are known not to be finite: it always throws.
[[noreturn]] void report_failure(Engine& engine, const TokenStore& store, const Task& task, const Walk& walk,
                                 bool updated);

// Collective. Throws NumericalError if a trainable value is not finite.
void require_finite_adapter(const Platform& platform, const Parameters& parameters, std::string_view when);

}  // namespace upcast
