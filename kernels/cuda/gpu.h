// What the operations ask about the GPU that they run on. The host tests link their own answers.
#pragma once

#include <c10/core/Device.h>

namespace upcast::kernels::cuda {

c10::Device current_device();

// 75, 80, 90, ...
int capability();

}  // namespace upcast::kernels::cuda
