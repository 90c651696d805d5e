// The type that products compute in.
#pragma once

#include <string_view>

#include "kernels/product.h"
#include "src/config/config.h"

namespace upcast {

// Resolves precision.compute for one device; `capability` is a GPU's (75, 80, 90, ...). Throws InputError if
// the GPU has no tensor cores for the type. `auto` depends on the hardware, so ranks must compare answers.
kernels::Compute choose_compute(ComputeChoice requested, at::DeviceType device, int capability);

// The value of precision.compute that asks for it.
ComputeChoice compute_setting(kernels::Compute compute);

constexpr bool needs_loss_scaling(kernels::Compute compute) {
  return compute == kernels::Compute::fp16;
}

// As the config spells it: "bf16".
std::string_view compute_name(kernels::Compute compute);

}  // namespace upcast
