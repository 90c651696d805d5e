// The first half of open_device(): which device a rank gets.
#pragma once

#include <string>

#include "dist/device.h"

namespace upcast::dist {

// Collective. Leaves `threads` unset. The program needs no other symbol of choose_device.cpp, so a test
// program computes on another device by defining this function itself.
DeviceInfo choose_device(Job& job, DeviceRequest request);

// A line for a rank that sees `visible` GPUs on a host whose ranks use `claimed`; empty if it sees them all.
// It is no error: NCCL copes with CUDA_VISIBLE_DEVICES, but not with a control group that hides the devices.
std::string hidden_gpus_hint(int visible, int claimed);

}  // namespace upcast::dist
