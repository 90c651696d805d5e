// Bounds on numbers, beyond which a run would overflow, learn nothing, or allocate without end.
#pragma once

#include "src/config/fields.h"

namespace upcast::fields {

// The range of fp32, in which the kernels hold their settings.
constexpr double kLeastFp32 = 1.2e-38;
constexpr double kMostFp32 = 3.4e38;

// Wraps `field` so that its numbers must lie within the bounds. Whether 0 is allowed is left to `field`.
Field between(Field field, double least, double most);
Field at_least(Field field, double least);
Field at_most(Field field, double most);

}  // namespace upcast::fields
