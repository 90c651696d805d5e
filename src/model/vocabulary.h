// The rows of the token tables that pretraining did not train: new ones, and stored ones that are nearly
// zero.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "src/adapter/parameters.h"
#include "src/base/layout.h"

namespace upcast {

struct Vocabulary {
  int64_t rows = 0;            // fewer than the model stores only if a starting adapter's tables shrank
  std::vector<int64_t> fresh;  // ascending: they train, and start near the mean of the others

  // These only say where training starts, so a checkpoint need not keep them.
  std::vector<int64_t> kept;  // ascending: fresh rows that start as a starting adapter saw them
  // That adapter's copies of frozen tables, by the name of the stored tensor.
  std::map<std::string, at::Tensor> copies;
};

// Of the `used` ids, those whose row is negligible beside the median row. Each norm multiplies the gradient
// of such a row by up to 1 / sqrt(eps), which overflows even fp32 in a deep model.
std::vector<int64_t> negligible_rows(const BaseLayout& layout, const WeightRequest& table,
                                     std::span<const int32_t> used);

// Value by value, allowing for a copy that was made of a model loaded in 16 bits.
at::Tensor same_to_16_bits(const at::Tensor& copy, const at::Tensor& stored);
// The rows of `copy`, which is as wide as the table, that differ from the stored ones or lie beyond them.
std::vector<int64_t> changed_rows(const BaseLayout& layout, const WeightRequest& table,
                                  const at::Tensor& copy);

// Starts a parameter as the rows `ids` of a table (all of them, if empty), with the fresh ones renewed.
Initialiser table_rows(const BaseLayout& layout, WeightRequest table, Vocabulary vocabulary,
                       std::vector<int64_t> ids);

}  // namespace upcast
