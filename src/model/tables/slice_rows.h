// How a frozen token table is cut into units.
#pragma once

#include "src/model/spec.h"

namespace upcast {

// A slice is about as large as a block, so that the gather buffers need be no larger than a block makes them.
int64_t rows_per_slice(const ModelSpec& spec, int64_t width);

}  // namespace upcast
