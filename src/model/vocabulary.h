// The rows of the token tables that pretraining did not train: new ones, and stored ones that are nearly
// zero.
#pragma once

#include <span>
#include <vector>

#include "src/adapter/parameters.h"
#include "src/base/layout.h"

namespace upcast {

struct Vocabulary {
  int64_t rows = 0;            // at least as many as the model stores
  std::vector<int64_t> fresh;  // ascending: they start near the mean of the others, and train
};

// Of the `used` ids, those whose row is negligible beside the median row. Each norm multiplies the gradient
// of such a row by up to 1 / sqrt(eps), which overflows even fp32 in a deep model.
std::vector<int64_t> negligible_rows(const BaseLayout& layout, const WeightRequest& table,
                                     std::span<const int32_t> used);

// Starts a parameter as the rows `ids` of a table (all of them, if empty), with the fresh ones renewed.
Initialiser table_rows(const BaseLayout& layout, WeightRequest table, Vocabulary vocabulary,
                       std::vector<int64_t> ids);

}  // namespace upcast
