// Every operation, dtype and encoding, at odd sizes and strides, with no tokens and with non-finite values.
#pragma once

#include <vector>

#include "kernels/checks/case.h"

namespace upcast::kernels::checks {

const std::vector<Case>& all_cases();

}  // namespace upcast::kernels::checks
