// Finds the rows of a stored table that pretraining never trained.
#pragma once

#include <span>
#include <vector>

#include "src/base/layout.h"

namespace upcast {

// Each list is ascending, and no id is in two.
struct RowFaults {
  // Negligible beside the median row. In an embedding, each norm multiplies the gradient of such a row by up
  // to 1 / sqrt(eps), which overflows even fp32 in a deep model.
  std::vector<int64_t> negligible;
  // Too close to several others for a frozen table to tell them apart, as spare tokens are.
  std::vector<int64_t> spare;
  // The same, but to only one. One of the two may be a trained row that was copied.
  std::vector<int64_t> paired;
};

// Among the `wanted` ids, in one pass over the table. The `ignored` rows are nobody's twins. Both lists are
// ascending.
RowFaults find_row_faults(const BaseLayout& layout, const WeightRequest& table,
                          std::span<const int64_t> wanted, std::span<const int64_t> ignored);

}  // namespace upcast
