// data.train and data.eval: files, or sources that each have settings of their own.
#pragma once

#include <span>

#include "src/config/fields.h"

namespace upcast {

// The files, globs and addresses of all of them, in order.
std::vector<std::string> files_of(std::span<const DataSource> sources);

namespace fields {

Field sources(std::vector<DataSource>& value);
Field sources_or_fraction(EvalData& value);

}  // namespace fields
}  // namespace upcast
