// data.train and data.eval: files, or sources that each have settings of their own.
#pragma once

#include <span>

#include "src/config/fields.h"

namespace upcast {

// The files, globs and addresses of all of them, in order.
std::vector<std::string> files_of(std::span<const DataSource> sources);

// Each source's share of the examples, where one without a weight has 1. Empty if there is nothing to mix:
// one source, or no weight at all.
std::vector<double> shares_of(std::span<const DataSource> sources);
// The same, for the value of data.train in recorded settings.
std::vector<double> recorded_shares(const Json& value);

namespace fields {

Field sources(std::vector<DataSource>& value);
Field sources_or_fraction(EvalData& value);

}  // namespace fields
}  // namespace upcast
