// The cases that every backend must pass: each operation, dtype and encoding, at odd sizes and strides, with
// no tokens and with non-finite values. A new case goes in all_cases.cpp, unless only a GPU has its path.
#pragma once

#include <vector>

#include "kernels/checks/case.h"

namespace upcast::kernels::checks {

const std::vector<Case>& all_cases();

}  // namespace upcast::kernels::checks
