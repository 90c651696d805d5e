// Each source's part in an update, where the training data has several.
#pragma once

#include "src/data/token_store.h"
#include "src/objective/objective.h"

namespace upcast {

// examples/NAME for each source, and loss/NAME for those that have one in this batch. `losses` has each
// example's term of the batch's loss, on the host.
Metrics source_metrics(const TokenStore& store, const Objective& objective, std::span<const int64_t> examples,
                       const at::Tensor& losses);

}  // namespace upcast
