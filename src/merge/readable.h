// Which weights transformers and vLLM read rightly in a quantised format. A merge leaves the others wide.
#pragma once

#include <map>
#include <string>

#include "src/base/layout.h"

namespace upcast {

// By name on disk, the projections that cannot be written in `format`, which has scales, and why.
std::map<std::string, std::string> misread_projections(const BaseLayout& layout, const WeightFormat& format);

// Whether nothing but Upcast reads the weight as its base stores it.
bool has_no_reader(const Weight& weight);

}  // namespace upcast
