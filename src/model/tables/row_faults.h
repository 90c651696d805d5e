// Finds the rows of a stored table that pretraining never trained.
#pragma once

#include <span>
#include <vector>

#include "src/base/layout.h"

namespace upcast {

// Each list is ascending, and no id is in two.
struct RowFaults {
  // Rows whose norm is negligible beside the median. In an embedding, each normalisation layer multiplies the
  // gradient of such a row by up to 1 / sqrt(eps), which overflows even fp32 in a deep model.
  std::vector<int64_t> negligible;
  // Near-duplicates of several other rows, as those of reserved tokens are. A frozen table
  // cannot tell them apart.
  std::vector<int64_t> spare;
  // Near-duplicates of exactly one other row. One of the two may be a trained row that was copied.
  std::vector<int64_t> paired;
};

// Checks the `wanted` ids, in one pass over the table. The `ignored` rows never count as near-duplicates of
// another row. Both lists must be ascending.
RowFaults find_row_faults(const BaseLayout& layout, const WeightRequest& table,
                          std::span<const int64_t> wanted, std::span<const int64_t> ignored);

}  // namespace upcast
