// optimizer.rate_multipliers, as a factor for each parameter.
#pragma once

#include "src/adapter/parameters.h"
#include "src/config/config.h"

namespace upcast {

// In the order of `parameters`. Throws InputError if a pattern decides the factor of none.
std::vector<double> rate_factors(const OptimizerConfig& config, const Parameters& parameters);

}  // namespace upcast
