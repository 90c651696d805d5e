// The CUDA side of device.h. Defined only in a build with CUDA.
#pragma once

#include <string>

#include "dist/device.h"

namespace upcast::dist {

struct GpuCount {
  int count = 0;
  std::string problem;  // CUDA's reason when there is none
};
GpuCount count_gpus();

// Tells GPUs apart across processes that each see a different set of them. It creates no context.
std::string gpu_identity(int index);

// Makes the GPU current, and runs one kernel on it. Throws InputError if it cannot be used.
DeviceInfo open_gpu(int index);

// Lets NCCL accept this rank on a GPU that another also uses. Call it before any communicator is made.
void prepare_nccl_for_shared_gpu(const Job& job);

int64_t gpu_peak_bytes(at::Device device);
std::string gpu_library_versions();

}  // namespace upcast::dist
